"""What an instruction does, as data. An effect decides nothing: order and findings belong to later stages."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import ClassVar, NamedTuple

from msgspec import Struct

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


class Order(Struct, frozen=True):
    scope: Scope = Scope.NONE
    acquire: bool = False
    release: bool = False
    system: bool = False


class Effect(Struct, frozen=True):
    """The base does nothing."""

    blocks: ClassVar[bool] = False  # may have to wait for other threads
    synchronizes: ClassVar[bool] = False  # always kept, and never run under a symbolic guard


class Sync(Effect, frozen=True):
    synchronizes = True


class Blocking(Sync, frozen=True):
    blocks = True


class Unsupported(Sync, frozen=True):
    cause: str


class Compute(Effect, frozen=True):
    function: Callable[..., Value | tuple[Value, ...]]
    inputs: tuple[Slot, ...]
    results: tuple[Slot, ...]
    adds: tuple[Slot, ...] = ()  # inputs that pass into the result unscaled: a pointer or a counter
    exact: bool = True  # False if the result is an uninterpreted function of the inputs
    compares: Callable[[Value, Value], Value] | None = None  # the difference that a comparison tests


class Unknown(Effect, frozen=True):
    """Results that may be anything."""

    results: tuple[Slot, ...]


class Jump(Effect, frozen=True):
    index: Slot | None = None


class Exit(Effect, frozen=True):
    pass


class Trap(Effect, frozen=True):
    pass


class Access(Effect, frozen=True):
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


class Fence(Sync, frozen=True):
    order: Order
    sequential: bool = False
    only: str = ""  # "init", "shared::cta" or "shared::cluster": the accesses to which it is restricted
    to_async: bool = False  # a restricted half that also joins the generic proxy to the async one


class ProxyFence(Sync, frozen=True):
    name: str  # as the bridges of a model name it


class Barrier(Blocking, frozen=True):
    number: Slot
    count: Slot | None
    waits: bool
    aligned: bool
    reduction: str = ""  # "popc", "and" or "or"
    vote: Slot | None = None
    result: Slot = 0


def is_counted_barrier(effect: Effect) -> bool:
    return isinstance(effect, Barrier) and effect.count is not None


class Partly(NamedTuple):
    """A result that may be anything in some threads."""

    value: Value
    undefined: int


class ActiveMask(Effect, frozen=True):
    result: Slot


class Collective(Blocking, frozen=True):
    """Lanes meet. `function` maps the threads, their number in the CTA and the inputs to the results."""

    members: Slot | None  # None: `.aligned`, so the whole warp
    function: Callable[..., tuple[Value | Partly | None, ...]] | None = None  # None: anything
    inputs: tuple[Slot, ...] = ()
    results: tuple[Slot, ...] = ()
    orders_memory: bool = False
    elects: bool = False
    team: int = 0  # the threads of a warp or warpgroup, if none of them may have exited


class SetRegisters(Blocking, frozen=True):
    """`setmaxnreg`"""

    count: int
    grows: bool


class ClusterBarrier(Blocking, frozen=True):
    waits: bool
    ordered: bool  # not `.relaxed`
    aligned: bool


class BarrierInit(Sync, frozen=True):
    barrier: Ref
    count: Slot | None  # None: `inval`


class Arrive(Sync, frozen=True):
    barrier: Ref
    order: Order
    count: Slot | None = None
    expects: Slot | None = None  # bytes, which come before the arrival
    delivers: Slot | None = None
    drops: bool = False
    must_not_complete: bool = False
    token: Slot = 0


class Wait(Blocking, frozen=True):
    barrier: Ref
    parity: Slot  # or a token, whose lowest bit is its phase's parity
    order: Order
    result: Slot
    by_token: bool = False


class ArriveWhenDone(Sync, frozen=True):
    """An arrival once the thread's earlier work of one unit is complete."""

    barrier: Ref
    unit: Unit
    counted: bool = True  # False: it first adds one to the pending count
    multicast: Slot | None = None
    pair: bool = False


class Commit(Sync, frozen=True):
    units: tuple[Unit, ...]


class WaitGroup(Sync, frozen=True):
    units: tuple[Unit, ...]
    pending: int  # groups that may stay in flight; -1 also completes what is not committed


class WgmmaCommit(Blocking, frozen=True):
    pass


class WarpWait(Blocking, frozen=True):
    """`WaitGroup` for work that belongs to a whole warp."""

    unit: Unit
    pending: int


class SmallCopy(Effect, frozen=True):
    """`cp.async`"""

    target: Ref
    source: Ref
    size: int
    source_size: Slot | None = None
    ignore_source: Slot | None = None


class BulkCopy(Sync, frozen=True):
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


class BulkZero(Sync, frozen=True):
    target: Ref
    size: Slot


class AsyncStore(Sync, frozen=True):
    target: Ref
    barrier: Ref
    element: int
    values: tuple[Slot, ...]
    reduces: bool


class TryCancel(Sync, frozen=True):
    target: Ref
    barrier: Ref
    multicast: bool


class MatrixAccess(Blocking, frozen=True):
    ref: Ref
    rows: int  # of 16 bytes, in each warp
    layout: str  # "plain", "transposed", or "shared" where a row belongs to all lanes
    results: tuple[Slot, ...] = ()  # none for a store
    values: tuple[Slot, ...] = ()


class TileAccess(Access, frozen=True):
    """`wmma.load` or `wmma.store`. Its `element` is a whole row."""

    blocks = synchronizes = True
    rows: int = 0
    bits: int = 0  # of a number
    stride: Slot = 0  # in numbers


class Wgmma(Blocking, frozen=True):
    a: Slot | None  # None: in registers
    b: Slot
    n: int
    element: int
    b_chunks: int  # of 16 bytes along K
    transposed: tuple[bool, bool]
    results: tuple[Slot, ...]
    a_registers: tuple[Slot, ...] = ()
    metadata: tuple[Slot, ...] = ()  # of a sparse A

    @property
    def fed(self) -> tuple[Slot, ...]:
        return *self.a_registers, *self.metadata


class MapReplace(Sync, frozen=True):
    ref: Ref
    field: str
    index: int
    value: Slot


class MapCopy(Blocking, frozen=True):
    target: Ref
    source: Ref
    scope: Scope


class MapFence(Sync, frozen=True):
    scope: Scope
    acquires: Ref | None


class TmemAllocation(Blocking, frozen=True):
    action: str  # "alloc", "dealloc" or "relinquish_alloc_permit"
    pair: bool
    ref: Ref | None = None  # where `alloc` stores the address, or the address to free
    columns: Slot | None = None


class TmemAccess(Blocking, frozen=True):
    ref: Ref
    lanes: int
    columns: tuple[tuple[int, int], ...]  # first and count, from the address
    results: tuple[Slot, ...] = ()  # none for a store


class TmemMma(Sync, frozen=True):
    d: Ref
    a: Slot | Ref
    b: Slot
    descriptor: Slot
    kind: str
    pair: bool
    weight_stationary: bool
    sparsity: Ref | None = None  # the metadata of a sparse A
    scales: tuple[Ref, ...] = ()  # of A and B


class TmemCopy(Sync, frozen=True):
    target: Ref
    source: Slot
    rows: int
    row_bytes: int
    pair: bool


class TmemFence(Sync, frozen=True):
    before: bool


class LaunchWait(Sync, frozen=True):
    """`griddepcontrol.wait`"""


class LaunchCheck(Sync, frozen=True):
    """Stands before an access to global memory that no `LaunchWait` may precede."""

    buffer: str
    writes: bool
    is_written: bool  # by the earlier launch, as the spec says


class RegisterCheck(Sync, frozen=True):
    """Stands before an instruction that may misuse a register of a `wgmma`. Its guard says whether it does."""

    earlier: Instruction
    use: str
