"""Finds the PTX of a kernel that was launched."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from glob import escape
from itertools import chain
from pathlib import Path

from fenceproof.capture.driver.trace import Image, Launched
from fenceproof.errors import InputError
from fenceproof.inputs.binaries import embedded_sources
from fenceproof.inputs.kernels import KEEP_PTX
from fenceproof.inputs.source import Reading, kernel_names
from fenceproof.launch.triton import parameter_names
from fenceproof.ptx.reader import Outline, outline
from fenceproof.ptx.text import read_text

_FATBIN, _CUBIN = b"\x50\xed\x55\xba", b"\x7fELF"
_TARGET = re.compile(r"(?m)^\s*\.target\s+sm_([0-9]+)([af]?)")
_TRITON_FILE_NAME = 150  # characters of a kernel's name


@dataclass(frozen=True, slots=True)
class Module:
    text: str
    kernels: frozenset[str]
    names: tuple[str, ...] = ()  # of the parameters of its only kernel

    @property
    def target(self) -> tuple[int, str]:
        found = _TARGET.search(self.text)
        return (int(found[1]), found[2]) if found else (0, "")

    def runs_on(self, capability: int) -> bool:
        least, suffix = self.target
        last = {"a": least, "f": least // 10 * 10 + 9}.get(suffix, capability)
        return least <= capability <= last


class Finder:
    """It reads each image once."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._modules: dict[Image, list[Module]] = {}
        self._outlines: dict[str, Outline] = {}

    def module_of(self, launch: Launched) -> Module | None:
        """The newest that this GPU can run, as the driver chooses. Raises `InputError` if an image cannot be read."""
        for image in launch.images:
            if image not in self._modules:
                self._modules[image] = list(self._read(image, launch.name))
        modules = (module for image in launch.images for module in self._modules[image])
        fitting = [module for module in modules if launch.name in module.kernels and module.runs_on(launch.capability)]
        return max(fitting, key=lambda module: module.target, default=None)

    def alone(self, module: Module, kernel: str) -> str:
        """The module's text without its other kernels."""
        if module.kernels == {kernel}:
            return module.text
        if module.text not in self._outlines:
            self._outlines[module.text] = outline(module.text, f"the PTX of {kernel}")
        outlined = self._outlines[module.text]
        text, pieces, start = outlined.header.text, [], 0
        for other in sorted(outlined.definitions):
            if other.is_entry and other.body and other.name != kernel:
                pieces.append(text[start : other.offset])
                start = _end_of_block(outlined.code, other.body.offset)
        return "".join([*pieces, text[start:]])

    def _read(self, image: Image, kernel: str) -> Iterator[Module]:
        try:
            with image.path.open("rb") as stream:
                magic = stream.read(4)
        except OSError:
            return  # a file that the program has removed
        if magic == _FATBIN:
            try:
                sources = embedded_sources(image.path, None, Reading(timeout=self._timeout))
            except InputError as error:
                if KEEP_PTX not in error.cause:
                    raise
                sources = []
            yield from (_module(source.text) for source in sources)
        elif magic != _CUBIN:
            yield _module(image.path.read_bytes().rstrip(b"\0").decode(errors="replace"))
        elif ptx := _beside_cubin(image, kernel):
            ir = ptx.with_suffix(".ttgir")
            yield _module(read_text(ptx), tuple(parameter_names(read_text(ir))) if ir.is_file() else ())


def _module(text: str, names: tuple[str, ...] = ()) -> Module:
    return Module(text, frozenset(kernel_names(text)), names)


def _beside_cubin(image: Image, kernel: str) -> Path | None:
    """Triton loads machine code, and its cache has the PTX beside the same bytes."""
    home = os.environ.get("TRITON_HOME") or Path.home()
    cache = Path(image.triton_cache or Path(home, ".triton/cache"))
    # A function may give its kernel another name than its files have, so those are tried last.
    patterns = f"*/{escape(kernel[:_TRITON_FILE_NAME])}.cubin", "*/*.cubin"
    cubins = chain([image.path], *map(cache.glob, patterns))
    same = (cubin for cubin in cubins if cubin.with_suffix(".ptx").is_file() and filecmp.cmp(cubin, image.path, False))
    return next((cubin.with_suffix(".ptx") for cubin in same), None)


def _end_of_block(code: str, start: int) -> int:
    depth = 0
    for brace in re.compile("[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return len(code)
