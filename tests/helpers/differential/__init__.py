"""Small random programs, and the comparison of both engines with exhaustive interleaving."""
