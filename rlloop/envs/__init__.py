"""Gymnasium envs, seen as flat float32 vectors."""
