"""Imagined time: the reference rollout, and the one objective."""
