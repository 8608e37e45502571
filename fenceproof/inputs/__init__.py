"""From what a user has (PTX, CUDA source, a binary, a folder, a Triton kernel) to PTX text and its spec."""

from fenceproof.inputs.kernels import Target, targets_of
from fenceproof.inputs.sources import Source, collect, source_of_text, source_of_triton

__all__ = ["Source", "Target", "collect", "source_of_text", "source_of_triton", "targets_of"]
