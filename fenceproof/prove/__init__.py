"""The fast engine: from a kernel and its launch to a verdict."""

from fenceproof.prove.passes import verify_kernel

__all__ = ["verify_kernel"]
