"""The losses, the optimiser and their schedule."""
