"""The steps that synchronize, and their checks."""
