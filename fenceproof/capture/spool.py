"""A folder into which any number of processes drop the kernels that they compile."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.inputs import Source

NOTHING_COMPILED = "nothing was verified: no kernel of Triton, CuTe DSL or TileLang was compiled"
Keep = Callable[[Any], None]  # takes what a language has compiled


def digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:12]


def keep(folders: Sequence[str], source_of: Callable[[Any], Source | None], compiled: Any) -> None:
    """The user's program goes on whatever happens here; a kernel that is lost is reported with the verdicts."""
    try:
        source = source_of(compiled)
    except InputError as error:
        _write(folders, {"file": error.file, "cause": error.cause})
    except Exception as error:
        _write(folders, {"file": type(compiled).__name__, "cause": f"cannot take its PTX and launch: {error!r}"})
    else:
        if source:
            _write(folders, {key: getattr(source, key) for key in ("file", "text", "metadata", "assumptions")})


def _write(folders: Sequence[str], entry: dict[str, Any]) -> None:
    text = json.dumps(entry, default=str)
    for folder in folders:
        with suppress(FileNotFoundError):  # a child may outlive the recording
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as stream:
                stream.write(text)
            os.replace(stream.name, Path(folder, f"{digest(text)}.json"))


def entries(folder: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"), key=os.path.getmtime)]


def unpack(found: Sequence[dict[str, Any]]) -> tuple[list[Source], list[InputError]]:
    """Each distinct kernel, and why others were lost."""
    sources: dict[tuple[str, object, object], Source] = {}
    for entry in (entry for entry in found if "text" in entry):
        source = Source(entry["file"], entry["text"], metadata=entry["metadata"], assumptions=(*entry["assumptions"],))
        sources.setdefault((source.text, entry["metadata"].get("spec"), entry["metadata"].get("hash")), source)
    lost = dict.fromkeys((entry["file"], entry["cause"]) for entry in found if "cause" in entry)
    distinct = list(sources.values())
    return [_as_variant(source, distinct) for source in distinct], [
        InputError(file, None, cause) for file, cause in lost
    ]


def _as_variant(source: Source, sources: Sequence[Source]) -> Source:
    """With the constants that tell it from other builds of its function. All of them would be too many to read."""
    own = source.metadata or {}
    kin = [about for other in sources if (about := other.metadata or {}).get("function") == own.get("function")]
    constants = own.get("constants", {}).items() if own.get("function") else ()
    differing = [f"{key}={value}" for key, value in constants if any(o["constants"].get(key) != value for o in kin)]
    if not (variant := ", ".join(differing)):
        return source
    assumptions = (*source.assumptions, f"it is compiled with {variant}")
    return replace(source, metadata={**own, "variant": variant}, assumptions=assumptions)
