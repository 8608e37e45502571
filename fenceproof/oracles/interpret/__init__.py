"""A concrete PTX interpreter with vector clocks. It shares no code with the engines, and checks what they claim."""

from fenceproof.oracles.interpret.confirmation import Confirmation, confirm, run
from fenceproof.oracles.interpret.violations import Violation

__all__ = ["Confirmation", "Violation", "confirm", "run"]
