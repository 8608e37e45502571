"""Finds the cheapest change that removes a finding, and the synchronization that a proof can do without."""

from fenceproof.repair.advice import advice_deadline, proof_seconds, with_advice
from fenceproof.repair.preconditions import with_precondition
from fenceproof.repair.redundant import with_redundant
from fenceproof.repair.search import Repair, repair_kernel

__all__ = [
    "Repair",
    "advice_deadline",
    "proof_seconds",
    "repair_kernel",
    "with_advice",
    "with_precondition",
    "with_redundant",
]
