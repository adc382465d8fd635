"""From an observation to an action: rollouts, their scores, the search, the actor and critics, and exploration."""
