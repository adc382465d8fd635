"""Numba kernels for the CPU. They take arrays, and know nothing of torch."""
