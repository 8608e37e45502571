"""What a run finds, as data. Every stage may import it; only `report/` turns it into text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fenceproof.launch.types import ParamKey, TensorMap
from fenceproof.ptx.syntax import Dim3, SourceLocation

Verdict = Literal["proved", "violated", "bounded", "unknown"]
Severity = Literal["error", "warning"]
Status = Literal["checked", "unreachable", "open"]

KINDS = (
    "proxy-race", "data-race", "scope-race", "barrier-init", "arrival-mismatch", "tx-mismatch", "phase-race",
    "deadlock", "divergence", "misaligned", "out-of-bounds", "uninitialized", "early-exit", "launch-race",
    "register-race",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Site:
    """An instruction that takes part in a finding. The first site is where the fault shows."""

    ptx_line: int
    ptx_column: int = 0
    source: SourceLocation | None = None
    label: str = ""  # "thread 128 writes bytes 0..1024 of `ring` through the async proxy"


@dataclass(frozen=True, slots=True)
class Step:
    """One instruction, as some threads of one CTA run it for the `occurrence`-th time (from 0, guard true)."""

    site: Site  # its label says what happens: "arrive on `empty[0]`; phase 0 completes"
    cta: int  # an index into `Witness.ctas`
    threads: tuple[int, ...]
    occurrence: int = 0
    completion: bool = False  # the step is the effect of the asynchronous operation, not its issue
    reads_from: tuple[int, ...] = ()  # for a strong read, by thread: which write of the location; 0 is the launch
    unit: str = ""  # of a completion: "bulk copy", "cp.async", "wgmma", "tcgen05"
    barrier: str = ""  # that the step arrives on or waits for
    phase: int | None = None  # of that barrier
    after: tuple[int, ...] = ()  # earlier steps of the schedule, in other threads, that are ordered before this one


@dataclass(frozen=True, slots=True)
class Value:
    key: ParamKey
    size: int
    value: int  # unsigned


CONTENTS_NOTE = "it shows where memory holds "  # begins a note of each finding that data may decide


@dataclass(frozen=True, slots=True)
class Loaded:
    """Bytes that global memory holds at launch, `offset` bytes behind the pointer parameter `pointer`."""

    pointer: ParamKey
    offset: int
    size: int
    value: int


@dataclass(frozen=True, slots=True)
class Witness:
    """A concrete launch and the order that shows a finding.

    A step of `order` waits for all earlier steps of `order`; every other instruction runs when it can. Bytes of
    parameters and of global memory that neither this nor the spec gives are 0.
    """

    grid: Dim3
    ctas: tuple[Dim3, ...]  # the CTAs that have to run: whole clusters, each in rank order
    values: tuple[Value, ...] = ()
    pointers: tuple[ParamKey, ...] = ()  # each points to a buffer of its own, of the spec's size if it has one
    memory: tuple[Loaded, ...] = ()
    tensor_maps: Mapping[ParamKey, TensorMap] = field(default_factory=dict)  # given or inferred
    cancelled: tuple[Dim3, ...] = ()  # the answers of `try_cancel`, in order; later requests fail
    order: tuple[Step, ...] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    sites: tuple[Site, ...]
    notes: tuple[str, ...] = ()  # the chain that orders the sites, and the link that is missing
    inputs: Mapping[str, int] = field(default_factory=dict)  # the free parameters that matter, by spec key
    schedule: tuple[Step, ...] = ()  # for the reader: the steps that matter, in order
    fix: str = ""
    rule: str = ""  # the name of the model's pattern, if one decided the severity
    witness: Witness | None = None  # every error has one
    names: Mapping[str, str] = field(default_factory=dict, compare=False)  # keys of `inputs`, by a parameter's name


@dataclass(frozen=True, slots=True)
class Reason:
    """Why a verdict is `unknown` or `bounded`, or why a proof says less than it seems to."""

    cause: str
    ptx_line: int | None = None
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class Action:
    """A synchronizing instruction or tracked access, over all the times that it ran."""

    site: Site  # its label is a verb: "waits on", "writes", "fences"
    targets: tuple[str, ...] = ()  # "full[0]", "ring 0..1024"
    unit: str = ""  # of an asynchronous operation: "bulk copy", "cp.async", "wgmma", "tcgen05"


@dataclass(frozen=True, slots=True)
class Role:
    """Threads that run the same actions."""

    threads: str  # "warps 0-3", "thread 128"
    actions: tuple[Action, ...]


@dataclass(frozen=True, slots=True)
class Account:
    """What became of one instruction that touches memory or synchronizes."""

    site: Site  # its label is the opcode
    status: Status
    why: str = ""


@dataclass(frozen=True, slots=True)
class Coverage:
    """What the run looked at, so that a check that did not run never looks like a pass."""

    roles: tuple[Role, ...] = ()
    barriers: tuple[str, ...] = ()  # "full[0]: 1 arrival", "barrier 0"
    buffers: tuple[str, ...] = ()
    accesses: int = 0  # instructions whose accesses were checked
    unreached: tuple[Site, ...] = ()  # synchronization that no allowed input reaches
    states: int = 0
    queries: int = 0
    instructions: tuple[Account, ...] = ()  # in the order of the PTX
    tensor_maps: tuple[tuple[ParamKey, TensorMap], ...] = ()  # that were used, given or inferred


@dataclass(frozen=True, slots=True)
class KernelResult:
    file: str
    name: str
    verdict: Verdict
    seconds: float = 0.0
    model: str = "default"
    assumptions: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    reasons: tuple[Reason, ...] = ()
    coverage: Coverage = Coverage()
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    exhaustive: bool = False  # the search reached its fixed point, so these are all the findings
    unchecked_buffers: tuple[str, ...] = ()  # that the kernel reads and writes, and whose races the proof leaves out
