"""The control problem, as a value: signals, cost terms and constraints."""
