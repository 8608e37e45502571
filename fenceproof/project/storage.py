"""Writes a file whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path

from fenceproof.errors import InputError


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(str(path), None, f"cannot be written: {error.strerror}") from None
