"""The folder of recorded launches: PTX and a spec for each, which `fenceproof verify` reads with no GPU."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fenceproof.capture.spool import digest
from fenceproof.errors import InputError
from fenceproof.inputs import Source
from fenceproof.launch import parse_spec, read_spec
from fenceproof.launch.demangle import short_name
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.resolve import host_launch
from fenceproof.launch.writing import spec_text_of_several
from fenceproof.ptx import parse
from fenceproof.ptx.syntax import Function
from fenceproof.ptx.text import normalize


class Folder:
    """A file's name holds a digest of the pair, which tells what we wrote from what the user wrote or edited."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(str(path), None, f"cannot make this folder: {error.strerror}") from None

    def source(self, kernel: str, text: str, spec: str, assumptions: tuple[str, ...] = ()) -> Source:
        """As it will be saved. A spec that the user has edited there is used in place of ours."""
        text, label = normalize(text), re.sub(r"\W+", "_", short_name(kernel), flags=re.ASCII)[:60].strip("_")
        spec = "".join(f"# assumes {' '.join(assumption.split())}\n" for assumption in assumptions) + spec
        file = self.path / f"{label}-{digest(text + spec)}.ptx"
        beside = file.with_suffix(".toml")
        own = read_spec(beside) if beside.is_file() else parse_spec(spec, str(beside))
        return Source(str(file), text, own, assumptions=assumptions)

    def compiled(self, source: Source) -> Source:
        """With what its compiler knew of the launch as its spec."""
        kernels = parse(source.text, source.file).entries
        launches = {kernel.name: _for_spec(host_launch(kernel, source.metadata), kernel) for kernel in kernels}
        return self.source(kernels[0].name, source.text, spec_text_of_several(launches), source.assumptions)

    def clear(self) -> None:
        """Removes what earlier runs saved, but for pairs that were edited."""
        for file in self.path.glob("*-*.ptx"):
            beside = file.with_suffix(".toml")
            with suppress(OSError, UnicodeError):
                if file.stem.endswith(f"-{digest(file.read_text('utf-8') + beside.read_text('utf-8'))}"):
                    file.unlink()
                    beside.unlink()

    def save(self, sources: list[Source]) -> None:
        try:
            for source in sources:
                assert source.spec
                for name, text in (source.file, source.text), (source.spec.document.file, source.spec.document.text):
                    if not Path(name).exists():
                        Path(name).write_text(text, "utf-8")
        except OSError as error:
            raise InputError(error.filename or str(self.path), None, f"cannot write it: {error.strerror}") from None


def _for_spec(launch: HostLaunch, kernel: Function) -> HostLaunch:
    """The PTX goes before a compiler's word, but a spec must not contradict it."""
    return replace(launch, block=kernel.reqntid or launch.block, cluster=kernel.reqnctapercluster or launch.cluster)
