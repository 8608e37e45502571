"""The steps that touch memory, and their checks."""
