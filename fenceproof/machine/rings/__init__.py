"""States that are equal up to a turn of their rings."""
