"""Reads PTX text into the typed module of `syntax`."""

from fenceproof.ptx.inline import kernel_of
from fenceproof.ptx.reader import parse, read_module
from fenceproof.ptx.scopes import written_name

__all__ = ["kernel_of", "parse", "read_module", "written_name"]
