"""What the commands share, and sweeps."""
