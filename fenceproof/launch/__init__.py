"""What is known of a launch, from a spec, Triton's metadata and the PTX."""

from fenceproof.launch.resolve import resolve_launch
from fenceproof.launch.spec import Spec, find_spec, parse_spec, read_spec
from fenceproof.launch.triton import find_metadata

__all__ = ["Spec", "find_metadata", "find_spec", "parse_spec", "read_spec", "resolve_launch"]
