"""Litmus tests of the PTX memory model, in the format of Dat3M."""

from fenceproof.oracles.litmus.decide import Decision, decide
from fenceproof.oracles.litmus.reader import parse_test, read_test

__all__ = ["Decision", "decide", "parse_test", "read_test"]
