"""What the parent asks of the child process that owns the GPU, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fenceproof.ptx.syntax import Dim3
from fenceproof.replay.arena import Arena
from fenceproof.replay.steering import Steering


@dataclass(frozen=True, slots=True)
class Job:
    """The launch that all batches of one replay share."""

    kernel: str
    architecture: tuple[int, str]
    grid: Dim3
    block: Dim3
    cluster: Dim3 | None
    dynamic_shared: int | None  # None: as much as the device allows
    arena: Arena
    patience: float  # seconds after which a waiting thread gives up
    random_data: bool = True
    is_cooperative: bool = False
    stubs: tuple[str, ...] = ()  # functions that the module only declares


@dataclass(frozen=True, slots=True)
class Image:
    """What ptxas made of some PTX."""

    cubin: bytes = b""  # empty if there is no ptxas, or it refused
    log: str = ""


@dataclass(frozen=True, slots=True)
class Batch:
    ptx: str
    steering: Steering
    runs: int
    is_reference: bool = False  # its outputs are what later batches are compared with
    image: Image = Image()
    leniency: int = 1  # a factor on the job's patience


@dataclass(frozen=True, slots=True)
class Difference:
    buffer: str
    bytes: int
    offset: int  # of the first 32-bit word that differs
    actual: int
    expected: int


@dataclass(frozen=True, slots=True)
class Tally:
    runs: int = 0
    wrong: int = 0
    hung: int = 0
    trapped: int = 0
    difference: Difference | None = None  # of the first wrong run
    stuck: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # threads by PTX line, in the first hung run
    error: str = ""  # of the first trap
    unstable: tuple[str, ...] = ()  # buffers that the reference does not fill alike each time
    is_idle: bool = False  # the reference changes no byte that is compared

    @property
    def failures(self) -> int:
        return self.wrong + self.hung + self.trapped

    def __add__(self, later: Tally) -> Tally:
        return Tally(
            self.runs + later.runs,
            self.wrong + later.wrong,
            self.hung + later.hung,
            self.trapped + later.trapped,
            self.difference or later.difference,
            self.stuck or later.stuck,
            self.error or later.error,
            self.unstable or later.unstable,
            self.is_idle or later.is_idle,
        )


@dataclass(frozen=True, slots=True)
class Answer:
    tally: Tally = Tally()
    device: str = ""
    capability: int = 0
    refusal: str = ""  # why the job or the batch cannot be launched
    machine_failed: bool = False  # the refusal has nothing to do with the batch
    context_lost: bool = False  # the child has to be started again
