"""Imagined time: a reference rollout, its fast twins, and the one scoring of trajectories."""
