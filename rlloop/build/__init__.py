"""From settings to objects. Only here is a backend chosen."""
