"""Hooks each kernel language once it is imported. The environment says where kernels go, so that children follow."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from fenceproof.capture.gpus import gpu_of

if TYPE_CHECKING:
    from fenceproof.inputs import Source

VARIABLE = "FENCEPROOF_RECORDINGS"
# Our module for each package. It has `is_package`, `is_compiled`, `source_of` and `hook`.
LANGUAGES = {"triton": "triton", "cutlass": "cute", "tilelang": "tilelang"}

_imported: list[str] = []
_undo = ExitStack()


class Destination(NamedTuple):
    folder: str
    arch: str | None


def destinations() -> list[Destination]:
    return [Destination(*entry) for entry in json.loads(os.environ.get(VARIABLE, "[]"))]


def set_variable(name: str, value: str, undo: ExitStack) -> None:
    if name in os.environ:
        undo.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        undo.callback(os.environ.pop, name, None)
    os.environ[name] = value


def language(package: str) -> Any:
    return import_module(f"fenceproof.capture.languages.{LANGUAGES[package]}")


def compiled_source(target: Any) -> Source | None:
    return next((ours.source_of(target) for ours in map(language, LANGUAGES) if ours.is_compiled(target)), None)


def follow_environment() -> None:
    _undo.close()
    for package in _imported:
        _hook(package)
    _watch_imports()


@cache
def _watch_imports() -> None:
    from wrapt import register_post_import_hook

    for package in LANGUAGES:
        register_post_import_hook(partial(_on_import, package), package)


def _on_import(package: str, module: Any) -> None:
    if language(package).is_package(module):
        _imported.append(package)
        _hook(package)


def _hook(package: str) -> None:
    if active := destinations():
        from fenceproof.capture.spool import keep

        gpu = next((gpu_of(destination.arch) for destination in reversed(active) if destination.arch), None)
        ours = language(package)
        ours.hook(partial(keep, [destination.folder for destination in active], ours.source_of), gpu, _undo)
