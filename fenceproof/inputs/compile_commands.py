"""Reads how a project builds its CUDA files from a `compile_commands.json`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.inputs.nvcc import Command, split_flags
from fenceproof.inputs.source import Reading
from fenceproof.ptx.text import read_json
from fenceproof.report.sources import shown_path

# These choose what nvcc writes, and where.
_OUTPUT_OPTIONS = (
    "-o", "--output-file", "-odir", "--output-directory", "-MF", "--dependency-output", "-MT",
    "--dependency-target-name", "-keep-dir", "--keep-dir",
)  # fmt: skip
_OUTPUT_FLAGS = (
    "-c", "--compile", "-ptx", "--ptx", "-cubin", "--cubin", "-fatbin", "--fatbin", "-MD", "-MMD", "-MP", "-keep",
    "--keep", "-save-temps", "--save-temps", "--generate-dependencies-with-compile", "-dw", "--device-w",
    "--generate-nonsystem-dependencies-with-compile", "-dlto", "--dlink-time-opt",
)  # fmt: skip
_RELOCATABLE = dict.fromkeys(("-dc", "--device-c"), "-rdc=true")


def cuda_commands(database: Path, reading: Reading) -> list[Command]:
    """The distinct ones. A CUDA file that another compiler builds goes to `reading.failures`."""
    entries = read_json(database)
    if not isinstance(entries, list):
        raise InputError(str(database), None, "this is no `compile_commands.json`, which holds a list of commands")
    commands, foreign = [], []
    for number, entry in enumerate(entries, 1):
        folder, file, words = _fields(database, number, entry)
        path = Path(shown_path(folder / file))
        at = next((at for at, word in enumerate(words) if Path(word).name == "nvcc"), None)  # after any `ccache`
        if at is None:
            if path.suffix == ".cu" or any(word.startswith("--cuda-gpu-arch") for word in words):
                foreign.append(InputError(str(path), None, f"{database} does not build it with nvcc; give its PTX"))
        elif path.suffix == ".cu" or "cu" in split_flags(words, ("-x", "--x"))[0]:
            flags = [
                _RELOCATABLE.get(word, word)
                for word in split_flags(words[at + 1 :], _OUTPUT_OPTIONS)[1]
                if word not in _OUTPUT_FLAGS and os.path.abspath(folder / word) != os.path.abspath(path)
            ]
            nvcc = str(folder / words[at]) if os.path.isfile(folder / words[at]) else None
            commands.append(Command(path, (*flags, *reading.nvcc_flags), folder, nvcc))
    if not commands and not foreign:
        raise InputError(str(database), None, "none of its commands compiles CUDA")
    reading.failures += foreign
    return list(dict.fromkeys(commands))


def _fields(database: Path, number: int, entry: Any) -> tuple[Path, str, list[str]]:
    match entry:
        case {"directory": str(folder), "file": str(file), "arguments": list(words)}:
            pass
        case {"directory": str(folder), "file": str(file), "command": str(command)}:
            try:
                words = shlex.split(command)
            except ValueError as error:
                raise InputError(str(database), None, f"command {number} cannot be split: {error}") from None
        case _:
            cause = f"entry {number} needs `directory`, `file`, and `command` or `arguments`"
            raise InputError(str(database), None, cause)
    if not all(isinstance(word, str) and "\0" not in word for word in (folder, file, *words)):
        raise InputError(str(database), None, f"entry {number} holds something that is no argument or path")
    return database.absolute().parent / folder, file, words
