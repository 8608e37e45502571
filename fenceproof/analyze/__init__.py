"""The part of a kernel that decides its synchronization and its addresses."""

from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.program import Program, build_program
from fenceproof.analyze.slicing import Detail

__all__ = ["Detail", "Kernel", "Program", "build_program"]
