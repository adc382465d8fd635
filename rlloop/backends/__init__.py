"""Optional fast implementations of the reference, for CPUs and CUDA. Everything works without this folder."""
