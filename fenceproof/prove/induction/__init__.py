"""Decides when a state needs no more search, and makes one state stand for many."""
