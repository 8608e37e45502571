"""Proves the synchronization of GPU kernels correct, or gives the schedule that breaks it."""

from importlib import import_module
from typing import TYPE_CHECKING

from fenceproof.errors import InputError

if TYPE_CHECKING:
    from fenceproof.api import Verification, record, verify

__version__ = "0.1.0"
__all__ = ["InputError", "Verification", "record", "verify"]


def __getattr__(name: str) -> object:
    # Loaded on first use: the command line and the pytest plugin import this package and must start fast.
    if name in __all__:
        return getattr(import_module("fenceproof.api"), name)
    raise AttributeError(f"module 'fenceproof' has no attribute {name!r}")
