"""Runs all threads of a cluster along one canonical schedule, and checks that it stands for every other."""
