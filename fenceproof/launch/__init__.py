"""What is known of a launch, from a spec, Triton's metadata and the PTX."""

from fenceproof.launch.resolve import resolve_launch
from fenceproof.launch.spec import Spec, find_spec, parse_spec, read_spec

__all__ = ["Spec", "find_spec", "parse_spec", "read_spec", "resolve_launch"]
