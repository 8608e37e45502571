"""A small program as data, and its PTX. A statement is one line, and stays valid wherever it is moved."""

from dataclasses import dataclass, field, replace

STAGE = 32  # bytes
HEADER = """.version 8.8
.target sm_90a
.address_size 64
.visible .entry k(.param .u64 source, .param .u64 sink, .param .u64 flags, .param .u32 trips)
{
.reg .pred %first, %zero, %p;
.reg .b32 %tid_, %cta, %role, %lane, %i, %n, %stage, %lap, %value, %buf, %bars, %a, %b, %x, %y, %sum;
.reg .b64 %source, %sink, %flags, %g, %token;
.shared .align 128 .b8 buf[128];
.shared .align 8 .b64 bars[8];
.shared .align 4 .b32 word[2];
ld.param.u64 %source, [source]; ld.param.u64 %sink, [sink]; ld.param.u64 %flags, [flags]; ld.param.u32 %n, [trips];
mov.u32 %tid_, %tid.x; mov.u32 %cta, %ctaid.x; mov.u32 %buf, buf; mov.u32 %bars, bars;
mov.u32 %i, 0; mov.u32 %stage, 0; mov.u32 %lap, 0; mov.u32 %sum, 0;"""
# A load whose result nothing uses may read uninitialized bytes, so every thread stores what it has read.
KEEP = "mad.lo.u32 %a, %role, 2, %lane; mad.wide.u32 %g, %a, 4, %sink; st.global.u32 [%g+768], %sum;"


@dataclass
class Role:
    lanes: int = 1
    before: list[str] = field(default_factory=list)
    loop: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)


@dataclass
class Program:
    family: str
    roles: list[Role]
    setup: list[str] = field(default_factory=list)  # for all roles; %zero holds in thread 0
    given: tuple[str, ...] = ()  # runs before that, and is never changed
    stages: int = 1
    trips: tuple[int, int] = (1, 1)  # the least and the most
    ctas: int = 1
    cluster: int = 1
    by_cta: bool = False  # a role is a CTA; else a warp
    one_warp: bool = False  # the roles are lanes of one warp
    divides: bool = False  # stage and lap come from a division; else they are counted

    def blocks(self):
        return [self.setup, *(block for role in self.roles for block in (role.before, role.loop, role.after))]

    def without(self, block, index):
        roles = [replace(r, before=[*r.before], loop=[*r.loop], after=[*r.after]) for r in self.roles]
        smaller = replace(self, roles=roles, setup=[*self.setup])
        del smaller.blocks()[block][index]
        return smaller

    @property
    def spec(self):
        width = 2 if self.one_warp else 32
        threads = (
            max(r.lanes for r in self.roles) if self.by_cta else width * (len(self.roles) - 1) + self.roles[-1].lanes
        )
        return (
            f"[launch]\nblock = [{threads}, 1, 1]\ngrid = [{self.ctas}, 1, 1]\ncluster = [{self.cluster}, 1, 1]\n"
            "[params]\n0 = { buffer = 1024 }\n1 = { buffer = 1024 }\n2 = { buffer = 16, fill = 0 }\n"
            f"3 = {{ min = {self.trips[0]}, max = {self.trips[1]} }}\n"
        )

    @property
    def ptx(self):
        shift = 1 if self.one_warp else 5
        lines = [HEADER, "mov.u32 %role, %cta;" if self.by_cta else f"shr.u32 %role, %tid_, {shift};"]
        lines.append(
            f"and.b32 %lane, %tid_, {(1 << shift) - 1}; setp.eq.u32 %first, %lane, 0; setp.eq.u32 %zero, %tid_, 0;"
        )
        lines.append("mad.lo.u32 %value, %cta, 128, %tid_; mad.lo.u32 %value, %value, 256, 1;")
        for number, role in enumerate(self.roles):
            lines.append(f"setp.eq.u32 %p, %role, {number}; setp.ge.and.u32 %p, %lane, {role.lanes}, %p; @%p ret;")
        lines += [*self.given, *self.setup]
        lines += (f"setp.eq.u32 %p, %role, {number}; @%p bra role{number};" for number in range(1, len(self.roles)))
        for number, role in enumerate(self.roles):
            lines += [f"role{number}:", *role.before]
            if role.loop:
                lines += [f"loop{number}: setp.ge.u32 %p, %i, %n; @%p bra done{number};", *role.loop]
                lines += [f"add.u32 %i, %i, 1; {self._advance()} bra loop{number};", f"done{number}:"]
            lines += [*role.after, f"{KEEP} ret;"]
        return "\n".join([*lines, "}", ""])

    def _advance(self):
        if self.divides:
            return f"rem.u32 %stage, %i, {self.stages}; div.u32 %lap, %i, {self.stages}; and.b32 %lap, %lap, 1;"
        wraps = f"add.u32 %stage, %stage, 1; setp.eq.u32 %p, %stage, {self.stages};"
        return f"{wraps} @%p xor.b32 %lap, %lap, 1; selp.b32 %stage, 0, %stage, %p;"
