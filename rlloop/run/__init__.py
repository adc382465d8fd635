"""The run folder: logs, checkpoint and pictures."""
