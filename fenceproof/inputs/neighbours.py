"""The files beside an input that describe its launch. One that is there and cannot be read is an error."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.inputs.source import Reading
from fenceproof.launch import Spec, read_spec
from fenceproof.launch.triton import parameter_names
from fenceproof.ptx.text import read_json, read_text

_STANDARD_OUTPUT = 1


def spec_paths(path: Path) -> tuple[Path, ...]:
    """Where the spec of a file is looked for, in order."""
    return path.with_suffix(".toml"), path.with_name("spec.toml")


def spec_for(path: Path, reading: Reading) -> Spec | None:
    if reading.spec:
        return reading.spec
    return next((read_spec(spec) for spec in spec_paths(path) if _is_there(spec, reading)), None)


def metadata_for(path: Path, reading: Reading) -> Mapping[str, Any] | None:
    """Triton's `FILE.json` beside `FILE.ptx`. Other JSON of that name is none of our business."""
    file = path.with_suffix(".json")
    if not _is_there(file, reading) or _is_our_output(file):
        return None
    try:
        metadata = read_json(file)
    except InputError as error:
        raise InputError(error.file, error.line, f"{error.cause}; it may be the metadata of {path.name}") from None
    if not (isinstance(metadata, dict) and "num_warps" in metadata):
        return None
    for key in ("num_warps", "shared", "num_ctas"):
        if type(value := metadata.get(key, 0)) is not int or value < 0:
            raise InputError(str(file), None, f"`{key}` of Triton's metadata must be a whole number")
    if _is_there(ir := path.with_suffix(".ttgir"), reading):
        metadata["parameters"] = parameter_names(read_text(ir))
    return metadata


def _is_there(file: Path, reading: Reading) -> bool:
    reading.consulted.add(file)
    if os.path.isfile(file):
        return True
    if os.path.lexists(file) and not os.path.isdir(file):
        raise InputError(str(file), None, "cannot read it: this is a broken link, or no regular file")
    return False


def _is_our_output(file: Path) -> bool:
    """As in `verify k.ptx --format json > k.json`, where the shell has just emptied it."""
    with suppress(OSError):
        return os.path.samestat(file.stat(), os.fstat(_STANDARD_OUTPUT))
    return False
