"""Benchmarks. Each is one command, `python -m experiments.NAME`, and writes to experiments/results/."""
