"""The counterexample file: all that another machine needs to run a finding."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.launch.demangle import short_name
from fenceproof.launch.types import WRITERS, Buffer, Launch, Param, TensorMap
from fenceproof.ptx.syntax import Function, Module, SourceLocation
from fenceproof.ptx.text import read_text
from fenceproof.repair.search import Repair
from fenceproof.replay.codec import FLAG, TEXT, Malformed, integer, mapping, one_of, optional, record, sequence
from fenceproof.results import KINDS, Finding, KernelResult, Loaded, Site, Step, Value, Witness

FORMAT = 1
MARKER = "fenceproof-counterexample"
MAX_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Counterexample:
    file: str
    kernel: str
    launch: Launch
    finding: Finding
    ptx: str
    control: str | None  # the repaired PTX, if a repair was found
    isolated: str | None = None  # the PTX with only the other errors repaired, so that a failure is this one's

    @property
    def witness(self) -> Witness:
        assert self.finding.witness is not None
        return self.finding.witness


# Each stored field is listed, so that a change to the classes cannot change the format.
_NATURAL = integer(0, (1 << 64) - 1)
_INTEGER = integer(-(1 << 128), 1 << 128)
_SIZE = integer(1, 16)
_KEY = sequence(integer(0, 1 << 16), 2, 2)
_EXTENT = sequence(integer(1, (1 << 32) - 1), 3, 3)
_INDEX = sequence(integer(0, (1 << 32) - 1), 3, 3)
_FRAME = record(SourceLocation, file=TEXT, line=_NATURAL, column=_NATURAL)
_SOURCE = record(SourceLocation, file=TEXT, line=_NATURAL, column=_NATURAL, inlined_at=sequence(_FRAME))
_SITE = record(Site, ptx_line=_NATURAL, ptx_column=_NATURAL, source=optional(_SOURCE), label=TEXT)
_STEP = record(
    Step,
    site=_SITE,
    cta=_NATURAL,
    threads=sequence(integer(0, 1023)),
    occurrence=integer(0, (1 << 32) - 1),
    completion=FLAG,
    reads_from=sequence(_INTEGER),
)
_DIMENSIONS = sequence(integer(1, 1 << 32), 1, 5)
_TENSOR_MAP = record(
    TensorMap,
    added=["padded_bits"],
    padded_bits=one_of((0, 4, 6)),
    box=_DIMENSIONS,
    element_bytes=one_of((1, 2, 4, 8)),
    swizzle=one_of((0, 32, 64, 128)),
    shape=optional(_DIMENSIONS),
)
_WITNESS = record(
    Witness,
    grid=_EXTENT,
    ctas=sequence(_INDEX, 1),
    values=sequence(record(Value, key=_KEY, size=_SIZE, value=_INTEGER)),
    pointers=sequence(_KEY),
    memory=sequence(record(Loaded, pointer=_KEY, offset=_INTEGER, size=_SIZE, value=_INTEGER)),
    tensor_maps=mapping(_KEY, _TENSOR_MAP),
    cancelled=sequence(_INDEX),
    order=sequence(_STEP),
)
_FINDING = record(
    Finding,
    kind=one_of(KINDS),
    severity=one_of(("error", "warning")),
    message=TEXT,
    sites=sequence(_SITE, 1),
    notes=sequence(TEXT),
    inputs=mapping(TEXT, _INTEGER),
    schedule=sequence(_STEP),
    fix=TEXT,
    rule=TEXT,
    witness=_WITNESS,
)
_BUFFER = record(Buffer, size=_NATURAL, fill=optional(integer(0, 255)), words=mapping(_NATURAL, _INTEGER))
_PARAM = record(
    Param, name=TEXT, size=_SIZE, low=_INTEGER, high=_INTEGER, multiple_of=integer(1, 1 << 64), buffer=optional(_BUFFER)
)
_LAUNCH = record(
    Launch,
    added=["grid", "written_by"],
    grid=optional(_EXTENT),
    written_by=mapping(_KEY, one_of(WRITERS)),
    block=_EXTENT,
    cluster=_EXTENT,
    dynamic_shared=optional(integer(0, 1 << 24)),
    params=mapping(_KEY, _PARAM),
    tensor_maps=mapping(_KEY, _TENSOR_MAP),
)
_FILE = record(
    Counterexample,
    added=["isolated"],
    file=TEXT,
    kernel=TEXT,
    launch=_LAUNCH,
    finding=_FINDING,
    ptx=TEXT,
    control=optional(TEXT),
    isolated=optional(TEXT),
)


def dump_counterexample(counterexample: Counterexample) -> str:
    parts = {"type": MARKER, "format": FORMAT} | _FILE.dump(counterexample)
    return "{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in parts.items()) + "\n}\n"


def parse_counterexample(text: str, file: str) -> Counterexample:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(file, error.lineno, f"not a counterexample file: {error.msg} (JSON)") from None
    except (RecursionError, ValueError):
        raise InputError(file, None, "not a counterexample file: too deep, or a number is too long") from None
    if not isinstance(data, dict) or data.get("type") != MARKER:
        raise InputError(file, None, "not a counterexample file; `verify --save-counterexamples DIR` writes them")
    version = data.get("format")
    if type(version) is int and version > FORMAT:
        raise InputError(file, None, f"format {version} is from a later release; upgrade fenceproof")
    try:
        integer(1, FORMAT).load(version, "format")
        counterexample: Counterexample = _FILE.load(data, "")
        _check_consistent(counterexample)
    except Malformed as error:
        raise InputError(file, None, str(error)) from None
    return counterexample


def _check_consistent(counterexample: Counterexample) -> None:
    witness, launch = counterexample.witness, counterexample.launch
    if prod(launch.block) > 1024:
        raise Malformed("`launch.block` has more than 1024 threads")
    if any(step.cta >= len(witness.ctas) for step in witness.order):
        raise Malformed("a step names a CTA that `finding.witness.ctas` lacks")
    for tensor in (*launch.tensor_maps.values(), *witness.tensor_maps.values()):
        if tensor.shape is not None and len(tensor.shape) != len(tensor.box):
            raise Malformed("a tensor map's `shape` and `box` differ in length")


def read_counterexample(path: Path) -> Counterexample:
    return parse_counterexample(read_text(path, MAX_BYTES), str(path))


def _printable(text: str) -> str:
    """Bytes of comments that were not UTF-8 become `?`, one for one, so that columns stay true."""
    return text.encode(errors="replace").decode()


def save_counterexamples(
    directory: Path, module: Module, entry: Function, launch: Launch, result: KernelResult, repair: Repair | None = None
) -> list[Path]:
    """Writes a file for each error. Its name ends in a digest of its contents, so it replaces no other."""
    paths = []
    for finding in result.findings:
        if finding.severity != "error" or finding.witness is None:
            continue
        # The witness's run ends at the fault, and a replay goes on to copies that only a proof has seen.
        maps = {**dict(result.coverage.tensor_maps), **finding.witness.tensor_maps}
        maps |= repair.result.coverage.tensor_maps if repair else ()
        finding = replace(finding, witness=replace(finding.witness, tensor_maps=maps))
        texts = (repair.control_for(finding), repair.isolated.get(finding.sites)) if repair else (None, None)
        file, ptx, variants = _printable(module.file), _printable(module.text), (t and _printable(t) for t in texts)
        text = dump_counterexample(Counterexample(file, entry.name, launch, finding, ptx, *variants))
        kernel = re.sub(r"[^A-Za-z0-9_]+", "_", short_name(result.name))[:48].strip("_")
        path = directory / f"{kernel}-{finding.kind}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.json"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise InputError(str(directory), None, f"cannot write a counterexample: {error.strerror}") from None
        paths.append(path)
    return paths
