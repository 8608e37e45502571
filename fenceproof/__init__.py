"""Proves the synchronization of GPU kernels correct, or gives the schedule that breaks it."""
