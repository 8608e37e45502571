"""Encodes the synchronization of unrolled threads, and lists the ways in which it could go wrong."""
