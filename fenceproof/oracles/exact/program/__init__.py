"""Unrolls every thread of a kernel into guarded operations."""
