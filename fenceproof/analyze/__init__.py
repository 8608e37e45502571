"""The part of a kernel that decides its synchronization and its addresses."""

from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.precision import Precision
from fenceproof.analyze.program import Program, build_program

__all__ = ["Kernel", "Precision", "Program", "build_program"]
