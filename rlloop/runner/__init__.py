"""One run from its start to its end: its task, its folder, and who drives it."""
