"""A small program as data, and its PTX. A statement is one line or a nest, and stays valid wherever it is moved."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from differential.renaming import with_fresh_registers

STAGE = 32  # bytes
LONG = 1000  # iterations
UNNAMED = "# unnamed: "  # hides a buffer from the engines; the interpreter's judge reads on
BUSY = "# A wait does work each time that it fails, so there is no end to the states.\n"
PARAMS = ".param .u64 source, .param .u64 sink, .param .u64 flags, "
PARAMS += ".param .u32 trips, .param .u32 tiles, .param .u32 pick"
MAPS = ", .param .align 64 .b8 map0[128], .param .align 64 .b8 map1[128]"
HEADER = """.version 8.8
.target sm_90a
.address_size 64
.visible .entry k({params})
{{
.reg .pred %first, %zero, %ready, %p, %q;
.reg .b32 %tid_, %cta, %role, %lane, %i, %n, %j, %tile, %tiles, %pick, %stage, %lap, %phase, %value, %buf, %bars;
.reg .b32 %pitch, %a, %b, %x, %y, %z, %w, %sum, %f<4>;
.reg .b64 %source, %sink, %flags, %g, %ptr, %alt, %map<2>;
.shared .align 1024 .b8 buf[{size}];
.shared .align 8 .b64 bars[8];
.shared .align 16 .b32 word[4];
ld.param.u64 %source, [source]; ld.param.u64 %sink, [sink]; ld.param.u64 %flags, [flags];
ld.param.u32 %n, [trips]; ld.param.u32 %tiles, [tiles]; ld.param.u32 %pick, [pick];
mov.u32 %tid_, %tid.x; mov.u32 %cta, %ctaid.x; mov.u32 %buf, buf; mov.u32 %bars, bars; setp.ne.u32 %ready, 0, 0;
mov.u32 %i, 0; mov.u32 %tile, 0; mov.u32 %stage, 0; mov.u32 %lap, 0; mov.u32 %phase, 0; mov.u32 %sum, 0;"""
# Declared only where a statement names them.
EXTRAS = {
    "spare": ".shared .align 1024 .b8 spare[{size}];",
    "slots": ".shared .align 8 .b64 slots[2];",
    "notes": ".shared .align 4 .b32 notes[320];",
    "stack": ".local .align 8 .b64 stack[2];",
    "%map": "mov.u64 %map0, map0; cvta.param.u64 %map0, %map0; mov.u64 %map1, map1; cvta.param.u64 %map1, %map1;",
}
# A load whose result nothing uses may read uninitialized bytes, so every thread stores what it has read.
KEEP = "mad.lo.u32 %a, %role, 32, %lane; mad.wide.u32 %g, %a, 4, %sink; st.global.u32 [%g+2048], %sum;"


class Saved(NamedTuple):
    """A program in a PTX file, with its spec beside it."""

    ptx: str
    spec: str
    family: str = "saved"

    @classmethod
    def read(cls, path):
        return cls(path.read_text(), path.with_suffix(".toml").read_text())


@dataclass
class Nest:
    """Statements under a branch or in a loop. Its labels are its own."""

    opening: str
    body: list
    closing: str


def _lines(block):
    for statement in block:
        if isinstance(statement, Nest):
            yield from (f"{{ {statement.opening}", *_lines(statement.body), f"{statement.closing} }}")
        else:
            yield statement


def _with_inner(block):
    yield block
    for statement in block:
        if isinstance(statement, Nest):
            yield from _with_inner(statement.body)


@dataclass
class Role:
    lanes: int = 1
    before: list = field(default_factory=list)
    loop: list = field(default_factory=list)
    after: list = field(default_factory=list)
    enter: list = field(default_factory=list)  # at the start of each tile
    leave: list = field(default_factory=list)  # at its end
    copies: int = 1  # how many warps or CTAs run this one piece of code, each with a %role of its own


@dataclass
class Program:
    """A role is a warp, or two lanes of one. The roles are dealt out evenly to the CTAs, in order."""

    family: str
    roles: list[Role]
    setup: list = field(default_factory=list)  # for all roles; %zero holds in thread 0
    given: tuple[str, ...] = ()  # runs before that, and is never changed
    stages: int = 1
    pitch: int = STAGE  # from one stage to the next
    trips: tuple[int, int] = (1, 1)  # the least and the most
    tiles: tuple[int, int] | None = None  # the same of an outer loop, through which stage and lap run on
    ragged: bool = False  # every other tile is one iteration shorter
    ctas: int = 1
    cluster: int = 1
    one_warp: bool = False  # the roles are lanes of one warp
    divides: bool = False  # stage and lap come from a division; else they are counted
    fresh: bool = False  # scratch registers are written once each
    named: bool = True  # whether the spec names the buffers that hold data
    busy: bool = False  # see BUSY
    tensor_map: str = ""  # the spec's keys for both maps

    def blocks(self):
        parts = (block for r in self.roles for block in (r.before, r.enter, r.loop, r.leave, r.after))
        return [inner for block in (self.setup, *parts) for inner in _with_inner(block)]

    def without(self, block, index, keep_body=False):
        smaller = deepcopy(self)
        statements = smaller.blocks()[block]
        statements[index : index + 1] = statements[index].body if keep_body else []
        return smaller

    @property
    def _lanes(self):
        return [role.lanes for role in self.roles for _ in range(role.copies)]

    @property
    def spec(self):
        each, hidden = len(self._lanes) // self.ctas, UNNAMED * (not self.named)
        threads = (2 if self.one_warp else 32) * (each - 1) + max(self._lanes[each - 1 :: each])
        picks = any("%pick" in line for block in self.blocks() for line in _lines(block))
        ranges = enumerate((self.trips, self.tiles or (1, 1), (0, int(picks))), 3)
        return (
            f"{BUSY * self.busy}[launch]\nblock = [{threads}, 1, 1]\n"
            f"grid = [{self.ctas}, 1, 1]\ncluster = [{self.cluster}, 1, 1]\n"
            f"[params]\n{hidden}0 = {{ buffer = 4096 }}\n{hidden}1 = {{ buffer = 4096 }}\n"
            "2 = { buffer = 16, fill = 0 }\n"
            + "".join(f"{number} = {{ min = {low}, max = {high} }}\n" for number, (low, high) in ranges)
            + "".join(
                f'[[tensor_map]]\nparam = "{number}"\n{self.tensor_map}\n' for number in (6, 7) if self.tensor_map
            )
        )

    @property
    def ptx(self):
        shift, each = 1 if self.one_warp else 5, len(self._lanes) // self.ctas
        lines = [
            f"shr.u32 %role, %tid_, {shift};" + f" mad.lo.u32 %role, %cta, {each}, %role;" * (self.ctas > 1),
            f"and.b32 %lane, %tid_, {(1 << shift) - 1}; setp.eq.u32 %first, %lane, 0; setp.eq.u32 %zero, %tid_, 0;",
            "mad.lo.u32 %value, %cta, 512, %tid_; mad.lo.u32 %value, %value, 256, 1;",
        ]
        for number, lanes in enumerate(self._lanes):
            if lanes < 32:
                lines.append(f"setp.eq.u32 %p, %role, {number}; setp.ge.and.u32 %p, %lane, {lanes}, %p; @%p ret;")
        lines += [*self.given, *_lines(self.setup)]
        end = 0
        for role in self.roles:
            end += role.copies
            lines += [f"{{ setp.ge.u32 %p, %role, {end}; @%p bra others;", *self._code(role), f"{KEEP} ret; others: }}"]
        body = "\n".join(with_fresh_registers(lines) if self.fresh else lines)
        header = "\n".join([HEADER, *(text for name, text in EXTRAS.items() if name in body)])
        return f"{header.format(params=PARAMS + MAPS * bool(self.tensor_map), size=4 * self.pitch)}\n" + (
            f"mov.u32 %pitch, {self.pitch};\n{body}\nret;\n}}\n"
        )

    def _code(self, role):
        counter, start = "%i", ""
        if self.tiles:
            counter, start = "%j", "and.b32 %j, %tile, 1; " if self.ragged else "mov.u32 %j, 0; "
        step = "add.u32 %j, %j, 1; " * bool(self.tiles) + f"add.u32 %i, %i, 1; {self._advance()} bra loop; done:"
        loop = [Nest(f"{start}loop: setp.ge.u32 %p, {counter}, %n; @%p bra done;", role.loop, step)] * bool(role.loop)
        work = [*role.enter, *loop, *role.leave]
        if self.tiles and work:
            head = "tile: setp.ge.u32 %p, %tile, %tiles; @%p bra tiled;"
            work = [Nest(head, work, "add.u32 %tile, %tile, 1; bra tile; tiled:")]
        return _lines([*role.before, *work, *role.after])

    def _advance(self):
        if self.divides:
            return f"rem.u32 %stage, %i, {self.stages}; div.u32 %lap, %i, {self.stages}; and.b32 %lap, %lap, 1;"
        wraps = f"add.u32 %stage, %stage, 1; setp.eq.u32 %p, %stage, {self.stages};"
        return f"{wraps} @%p xor.b32 %lap, %lap, 1; selp.b32 %stage, 0, %stage, %p;"
