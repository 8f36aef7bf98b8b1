"""Each suite runs measuring processes and prints a table."""
