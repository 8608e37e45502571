"""Lists the PTX files under a folder, and says what it passes over."""

from __future__ import annotations

import os
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.inputs.source import Reading
from fenceproof.ptx.text import unreadable
from fenceproof.report.wording import listed

_DEVICE_CODE = (".cu", ".cubin", ".fatbin")


def ptx_files(top: Path, reading: Reading) -> tuple[list[Path], list[str]]:
    """Links are followed, and each folder is read once. What cannot be read goes to `reading.failures`."""
    found: list[Path] = []
    hidden: list[Path] = []
    others: list[Path] = []
    seen = {os.path.realpath(top)}

    def fail(error: OSError) -> None:
        reading.failures.append(unreadable(error.filename, error))

    for parent, folders, files in os.walk(top, onerror=fail, followlinks=True):
        reading.consulted.add(Path(parent))
        entered = []
        for name in sorted(folders):
            if name.startswith("."):
                hidden.append(Path(parent, name))
            elif (real := os.path.realpath(Path(parent, name))) not in seen:
                seen.add(real)
                entered.append(name)
        folders[:] = entered
        for path in (Path(parent, name) for name in sorted(files)):
            suffix = path.suffix.lower()
            if suffix == ".ptx" and os.path.isfile(path):
                found.append(path)
            elif suffix == ".ptx" or not (suffix or os.path.exists(path)):  # a link with no suffix may mean a folder
                cause = "cannot read it: this is a broken link, or no regular file"
                reading.failures.append(InputError(str(path), None, cause))
            elif suffix in _DEVICE_CODE and not os.path.exists(path.with_suffix(".ptx")):
                others.append(path)
    left_out = {"hidden folders are not searched": hidden, "only PTX is taken from a folder; left out": others}
    return sorted(found), [f"{why}: {listed(list(map(str, paths)), 4)}" for why, paths in left_out.items() if paths]
