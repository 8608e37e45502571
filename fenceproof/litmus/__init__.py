"""Litmus tests of the PTX memory model, in the format of Dat3M."""

from fenceproof.litmus.decide import Decision, decide
from fenceproof.litmus.reader import parse_test, read_test

__all__ = ["Decision", "decide", "parse_test", "read_test"]
