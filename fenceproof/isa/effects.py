"""What an instruction does, as data. An effect decides nothing: order and findings belong to later stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple

from fenceproof.ptx.syntax import Instruction
from fenceproof.terms.term import Value

Slot = int  # an index into the values of a group of threads


class Scope(IntEnum):
    """Within one launch, `.sys` orders what `.gpu` does. `Order.system` tells them apart."""

    NONE = 0  # a weak access
    CTA = 1
    CLUSTER = 2
    GPU = 3


class Unit(IntEnum):
    """Kinds of asynchronous work that complete separately."""

    NONE = 0
    CP_ASYNC = 1
    BULK_READ = 2
    BULK_WRITE = 3
    WGMMA = 4
    TC_PIPE = 5
    TC_LOAD = 6
    TC_STORE = 7


class Ref(NamedTuple):
    slot: Slot
    offset: int
    space: str  # "generic", "global", "shared::cta", "shared::cluster", "local", "param", "const" or "tmem"


@dataclass(frozen=True)
class Order:
    scope: Scope = Scope.NONE
    acquire: bool = False
    release: bool = False
    system: bool = False


@dataclass(frozen=True)
class Effect:
    """The base does nothing."""

    blocks: ClassVar[bool] = False  # may have to wait for other threads
    synchronizes: ClassVar[bool] = False  # always kept, and never run under a symbolic guard


class Sync(Effect):
    synchronizes = True


class Blocking(Sync):
    blocks = True


@dataclass(frozen=True)
class Unsupported(Sync):
    cause: str


@dataclass(frozen=True)
class Compute(Effect):
    function: Callable[..., Value | tuple[Value, ...]]
    inputs: tuple[Slot, ...]
    results: tuple[Slot, ...]
    adds: tuple[Slot, ...] = ()  # inputs that pass into the result unscaled: a pointer or a counter
    exact: bool = True  # False if the result is an uninterpreted function of the inputs
    compares: Callable[[Value, Value], Value] | None = None  # the difference that a comparison tests


@dataclass(frozen=True)
class Unknown(Effect):
    """Results that may be anything."""

    results: tuple[Slot, ...]


@dataclass(frozen=True)
class Jump(Effect):
    labels: tuple[str, ...]
    index: Slot | None = None


class Exit(Effect):
    pass


class Trap(Effect):
    pass


@dataclass(frozen=True)
class Access(Effect):
    """`ld`, `st`, `atom` or `red`."""

    ref: Ref
    element: int  # bytes
    elements: int
    order: Order
    results: tuple[Slot, ...] = ()
    values: tuple[Slot, ...] = ()
    signed: bool = False
    volatile: bool = False
    read_only: bool = False  # `.nc`: nothing may write these bytes during the launch
    update: Callable[..., Value] | None = None  # of an atomic: the new value from the old one and `values`
    conditional: bool = False  # `cas`
    multicast: bool = False  # `multimem`: other GPUs reach these bytes too

    @property
    def writes(self) -> bool:
        return bool(self.values)


@dataclass(frozen=True)
class Fence(Sync):
    order: Order
    sequential: bool = False
    only: str = ""  # "init", "shared::cta" or "shared::cluster": the accesses to which it is restricted
    to_async: bool = False  # a restricted half that also joins the generic proxy to the async one


@dataclass(frozen=True)
class ProxyFence(Sync):
    name: str  # as the bridges of a model name it


@dataclass(frozen=True)
class Barrier(Blocking):
    number: Slot
    count: Slot | None
    waits: bool
    aligned: bool
    reduction: str = ""  # "popc", "and" or "or"
    vote: Slot | None = None
    result: Slot = 0


class Partly(NamedTuple):
    """A result that may be anything in some threads."""

    value: Value
    undefined: int


@dataclass(frozen=True)
class ActiveMask(Effect):
    result: Slot


@dataclass(frozen=True)
class Collective(Blocking):
    """Lanes meet. `function` maps the threads, their number in the CTA and the inputs to the results."""

    members: Slot | None  # None: `.aligned`, so the whole warp
    function: Callable[..., tuple[Value | Partly | None, ...]] | None = None  # None: anything
    inputs: tuple[Slot, ...] = ()
    results: tuple[Slot, ...] = ()
    orders_memory: bool = False
    elects: bool = False
    team: int = 0  # the threads of a warp or warpgroup, if none of them may have exited


@dataclass(frozen=True)
class SetRegisters(Blocking):
    """`setmaxnreg`"""

    count: int
    grows: bool


@dataclass(frozen=True)
class ClusterBarrier(Blocking):
    waits: bool
    ordered: bool  # not `.relaxed`
    aligned: bool


@dataclass(frozen=True)
class BarrierInit(Sync):
    barrier: Ref
    count: Slot | None  # None: `inval`


@dataclass(frozen=True)
class Arrive(Sync):
    barrier: Ref
    order: Order
    count: Slot | None = None
    expects: Slot | None = None  # bytes, which come before the arrival
    delivers: Slot | None = None
    drops: bool = False
    must_not_complete: bool = False
    token: Slot = 0


@dataclass(frozen=True)
class Wait(Blocking):
    barrier: Ref
    parity: Slot  # or a token, whose lowest bit is its phase's parity
    order: Order
    result: Slot
    by_token: bool = False


@dataclass(frozen=True)
class ArriveWhenDone(Sync):
    """An arrival once the thread's earlier work of one unit is complete."""

    barrier: Ref
    unit: Unit
    counted: bool = True  # False: it first adds one to the pending count
    multicast: Slot | None = None
    pair: bool = False


@dataclass(frozen=True)
class Commit(Sync):
    units: tuple[Unit, ...]


@dataclass(frozen=True)
class WaitGroup(Sync):
    units: tuple[Unit, ...]
    pending: int  # groups that may stay in flight; -1 also completes what is not committed


class WgmmaCommit(Blocking):
    pass


@dataclass(frozen=True)
class WarpWait(Blocking):
    """`WaitGroup` for work that belongs to a whole warp."""

    unit: Unit
    pending: int


@dataclass(frozen=True)
class SmallCopy(Effect):
    """`cp.async`"""

    target: Ref
    source: Ref
    size: int
    source_size: Slot | None = None
    ignore_source: Slot | None = None


@dataclass(frozen=True)
class BulkCopy(Sync):
    """With `coordinates`, the global side is a tensor map."""

    target: Ref
    source: Ref
    size: Slot | None
    barrier: Ref | None
    multicast: Slot | None = None
    coordinates: tuple[Slot, ...] = ()
    rows: int = 0  # of `gather4` and `scatter4`
    reduces: bool = False
    element: int = 0  # bytes, of a reduction that names its type
    pair: bool = False
    im2col: bool = False  # its box counts channels and pixels, whatever the tensor's rank
    offsets: tuple[Slot, ...] = ()  # of an `im2col` load


@dataclass(frozen=True)
class BulkZero(Sync):
    target: Ref
    size: Slot


@dataclass(frozen=True)
class AsyncStore(Sync):
    target: Ref
    barrier: Ref
    element: int
    values: tuple[Slot, ...]
    reduces: bool


@dataclass(frozen=True)
class TryCancel(Sync):
    target: Ref
    barrier: Ref
    multicast: bool


@dataclass(frozen=True)
class MatrixAccess(Blocking):
    ref: Ref
    rows: int  # of 16 bytes, in each warp
    layout: str  # "plain", "transposed", or "shared" where a row belongs to all lanes
    results: tuple[Slot, ...] = ()  # none for a store
    values: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class TileAccess(Access):
    """`wmma.load` or `wmma.store`. Its `element` is a whole row."""

    blocks = synchronizes = True
    rows: int = 0
    bits: int = 0  # of a number
    stride: Slot = 0  # in numbers


@dataclass(frozen=True)
class Wgmma(Blocking):
    a: Slot | None  # None: in registers
    b: Slot
    n: int
    element: int
    b_chunks: int  # of 16 bytes along K
    transposed: tuple[bool, bool]
    results: tuple[Slot, ...]
    a_registers: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class MapReplace(Sync):
    ref: Ref
    field: str
    index: int
    value: Slot


@dataclass(frozen=True)
class MapCopy(Blocking):
    target: Ref
    source: Ref
    scope: Scope


@dataclass(frozen=True)
class MapFence(Sync):
    scope: Scope
    acquires: Ref | None


@dataclass(frozen=True)
class TmemAllocation(Blocking):
    action: str  # "alloc", "dealloc" or "relinquish_alloc_permit"
    pair: bool
    ref: Ref | None = None  # where `alloc` stores the address, or the address to free
    columns: Slot | None = None


@dataclass(frozen=True)
class TmemAccess(Blocking):
    ref: Ref
    lanes: int
    columns: tuple[tuple[int, int], ...]  # first and count, from the address
    results: tuple[Slot, ...] = ()  # none for a store


@dataclass(frozen=True)
class TmemMma(Sync):
    d: Ref
    a: Slot | Ref
    b: Slot
    descriptor: Slot
    kind: str
    pair: bool
    weight_stationary: bool
    sparsity: Ref | None = None  # the metadata of a sparse A
    scales: tuple[Ref, ...] = ()  # of A and B


@dataclass(frozen=True)
class TmemCopy(Sync):
    target: Ref
    source: Slot
    rows: int
    row_bytes: int
    pair: bool


@dataclass(frozen=True)
class TmemFence(Sync):
    before: bool


class LaunchWait(Sync):
    """`griddepcontrol.wait`"""


@dataclass(frozen=True)
class LaunchCheck(Sync):
    """Stands before an access to global memory that no `LaunchWait` may precede."""

    buffer: str
    writes: bool
    is_written: bool  # by the earlier launch, as the spec says


@dataclass(frozen=True)
class RegisterCheck(Sync):
    """Stands before an instruction that may misuse a register of a `wgmma`. Its guard says whether it does."""

    earlier: Instruction
    use: str
