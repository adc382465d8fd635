"""From settings to objects. Only here is a fast path chosen."""
