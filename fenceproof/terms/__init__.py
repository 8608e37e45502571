"""Symbolic integers over all the threads of a CTA at once, and what a path knows about them."""
