"""Verifies many kernels side by side, each in a process of its own with hard limits on time and memory."""

from fenceproof.run.batch import Batch, Outcome, Request
from fenceproof.run.options import Options
from fenceproof.run.summary import summarize

__all__ = ["Batch", "Options", "Outcome", "Request", "summarize"]
