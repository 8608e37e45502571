"""Python runs this as it starts, in each child of a process that records."""

import os
import sys
from contextlib import suppress
from importlib import import_module

with suppress(ImportError):  # another Python, which has no Fenceproof
    import_module("fenceproof.capture.hooks").follow_environment()

# The user's own module of this name would have run in its place.
_this = sys.modules.pop(__name__)
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
try:
    import_module(__name__)
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _this
