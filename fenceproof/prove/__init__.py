"""From a kernel and its launch to a verdict. The only stage that asks Z3."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fenceproof.prove.engine import verify_kernel

__all__ = ["verify_kernel"]


def __getattr__(name: str) -> Any:
    """The exact engine lives below this package, and does not need the fast one loaded."""
    if name != "verify_kernel":
        raise AttributeError(name)
    from fenceproof.prove import engine

    return engine.verify_kernel
