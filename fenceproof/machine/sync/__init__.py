"""The steps that synchronize, and their checks."""

from fenceproof.machine.sync import launches as launches  # registers its handlers
