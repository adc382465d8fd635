"""From many runs to statistics, a table and curves."""
