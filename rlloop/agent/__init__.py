"""From observations to actions: deciding, exploring, stepping envs and playing episodes."""
