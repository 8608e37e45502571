"""Runs a counterexample on a GPU. Nothing here needs Z3, and only `gpu.py` needs CUDA."""

from fenceproof.replay.counterexample import Counterexample, read_counterexample, save_counterexamples
from fenceproof.replay.outcome import Outcome, describe
from fenceproof.replay.run import replay

__all__ = ["Counterexample", "Outcome", "describe", "read_counterexample", "replay", "save_counterexamples"]
