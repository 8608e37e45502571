"""The part of a kernel that decides its synchronization and its addresses."""

from fenceproof.skeleton.kernel import Kernel
from fenceproof.skeleton.program import Program, build_program
from fenceproof.skeleton.slicing import Detail

__all__ = ["Detail", "Kernel", "Program", "build_program"]
