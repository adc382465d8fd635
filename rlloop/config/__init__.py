"""From overrides to one checked record."""
