"""The exact engine: every execution of a small, bounded launch, as one formula."""

from fenceproof.oracles.exact.verify import verify_kernel

__all__ = ["verify_kernel"]
