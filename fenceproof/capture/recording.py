"""The context manager that collects what a program and its children compile."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from fenceproof.capture import hooks, spool
from fenceproof.capture.gpus import gpu_of

_STARTUP = str(Path(__file__).with_name("startup"))


class Recording:
    """The kernels that Triton, CuTe DSL and TileLang compile within a `with` block. `fenceproof.verify` takes it."""

    def __init__(self, arch: str | None = None) -> None:
        self._arch, self._undo = None if arch is None else gpu_of(arch).arch, ExitStack()
        self._folder: str | None = None
        self._earlier: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        self._folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="fenceproof-"))
        self._undo.callback(hooks.follow_environment)
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        hooks.set_variable("PYTHONPATH", path, self._undo)
        hooks.set_variable(hooks.VARIABLE, json.dumps([*hooks.destinations(), (self._folder, self._arch)]), self._undo)
        hooks.follow_environment()
        return self

    def __exit__(self, *_: object) -> None:
        self._earlier, self._folder = self._entries(), None
        self._undo.close()

    def _entries(self) -> list[dict[str, Any]]:
        return [*self._earlier, *(spool.entries(self._folder) if self._folder else ())]


def entries_of(recording: Recording) -> list[dict[str, Any]]:
    """As plain data, which `spool.unpack` reads."""
    return recording._entries()
