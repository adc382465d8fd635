"""Stored experience: the ring buffer and dataset files."""
