"""Pointers that are only known at run time, and writes of one value."""

from copy import deepcopy

from differential import statements as s
from differential.programs import Program, Role

_PICK, _PARITY = "mov.u32 %z, %pick;", "and.b32 %z, %role, 1;"
# Reads back a word that the thread wrote only if %pick is 0.
_RECALLED = (
    "mad.wide.u32 %alt, %role, 8, %flags; mad.wide.u32 %g, %pick, 4, %alt; st.global.u32 [%g], 1;"
    " ld.global.u32 %z, [%alt];"
)
_BASES = {"shared": "%buf", "global": "%sink"}
_OBJECTS = {
    "buf": "cvta.shared.u64 {}, buf;",
    "word": "cvta.shared.u64 {}, word;",
    "spare": "cvta.shared.u64 {}, spare;",
    "sink": "cvta.global.u64 {}, %sink;",
    "source": "cvta.global.u64 {}, %source;",
}


def _table(space, base):
    """Thread 0 fills a table for its CTA, but a local one is each thread's own."""
    guard, meet = ("", "") if space == "local" else ("@%zero ", s.CTA_BARRIER)
    fill = f"{guard}st.{space}.u64 [%g], %ptr; {guard}st.{space}.u64 [%g+8], %alt;"
    return f"{base} {fill} {meet} mad.wide.u32 %g, %z, 8, %g; ld.{space}.u64 %ptr, [%g];"


# Each leaves %ptr as it is if %z is 0, and makes it %alt if %z is 1.
_CHOICES = (
    "setp.eq.u32 %p, %z, 0; selp.b64 %ptr, %ptr, %alt, %p;",
    "setp.ne.u32 %p, %z, 0; @%p mov.u64 %ptr, %alt;",
    "{ setp.eq.u32 %p, %z, 0; @%p bra chosen; mov.u64 %ptr, %alt; chosen: }",
    _table("local", "mov.u64 %g, stack;"),
    _table("shared", "mov.u64 %g, slots;"),
    _table("global", "mad.wide.u32 %g, %cta, 16, %sink; add.u64 %g, %g, 1536;"),
)
# Each leaves %ptr as it is.
_DETOURS = (
    "mad.wide.u32 %g, %pick, 4, %ptr; min.u64 %ptr, %ptr, %g;",
    "mad.wide.s32 %g, %pick, -4, %ptr; max.u64 %ptr, %g, %ptr;",
    "mov.b64 {%x, %y}, %ptr; mov.b64 %ptr, {%x, %y};",
    "add.u64 %ptr, %ptr, 15; and.b64 %ptr, %ptr, -16;",
)


def _choose(dice, first, second, index):
    both = f"{_OBJECTS[first].format('%ptr')} {_OBJECTS[second].format('%alt')}"
    return f"{index} {both} {dice.choice(_CHOICES)} {dice.choice(_DETOURS) * dice.flip(0.4)}"


def choose_stages(dice):
    """A statement after which the stages of any family lie in one of two arrays."""
    direct = "mov.u32 %a, spare; setp.eq.u32 %p, %pick, 0; selp.b32 %buf, %buf, %a, %p;"
    clamped = "mad.lo.u32 %a, %pick, 128, %buf; min.u32 %buf, %a, %buf;"
    generic = f"{_choose(dice, 'buf', 'spare', _PICK)} cvta.to.shared.u64 %g, %ptr; cvt.u32.u64 %buf, %g;"
    return dice.choice((direct, clamped, generic, generic))


def pointers(dice):
    """Warps exchange words through a generic pointer into one of two objects, or CTAs each write their own."""
    if dice.flip(0.25):
        row = f"shr.u32 %a, %role, {dice.right(1, 2)}; mad.wide.u32 %g, %a, 4, %ptr;"
        role = Role(loop=[f"{row} st.u32 [%g], %value;", f"{row} ld.u32 %x, [%g]; add.u32 %sum, %sum, %x;"], copies=3)
        given = (_OBJECTS["sink"].format("%ptr"),)
        return Program("pointers", [role], [_choose(dice, "sink", "source", dice.right(_PARITY, _PICK))], given, ctas=3)
    first, second = dice.sample(sorted(_OBJECTS), 2)
    offset, meet = dice.right(0, 16, 2), s.CTA_BARRIER
    if dice.flip(0.3):
        asks = f"isspacep.{dice.choice(('shared', 'global'))} %q, %ptr;"
        meet = f"{asks} @%q bar.sync 0; {dice.right('@!%q bar.sync 0;', '')}"
    write = f"mad.wide.u32 %g, %role, 4, %ptr; st.u32 [%g+{offset}], %value;"
    read = f"xor.b32 %a, %role, 1; mad.wide.u32 %g, %a, 4, %ptr; ld.u32 %x, [%g+{offset}]; add.u32 %sum, %sum, %x;"
    loop = [write, meet, read, dice.right(s.CTA_BARRIER, s.WARP_BARRIER)]
    roles = [Role(loop=loop, copies=2)] if dice.flip() else [Role(loop=loop), Role(loop=[*loop])]
    setup = [_choose(dice, first, second, dice.right(dice.choice((_PICK, _PICK, _RECALLED)), _PARITY))]
    given = (_OBJECTS[first].format("%ptr"),)
    return Program("pointers", roles, setup, given, trips=dice.trips(2))


def clear(space, value, wide=False):
    base = _BASES[space]
    data = f"v2.u32 [{base}], {{%y, %y}}" if wide else f"u32 [{base}], %y"
    return f"mov.u32 %y, {value}; st.{space}.{data};"


def same_values(dice):
    """Every thread writes one value to one word, and some read it before or after."""
    space, value = dice.choice(("shared", "shared", "global")), dice.choice((0, 7, "%i", "%pick"))
    read = f"ld.{space}.u32 %x, [{_BASES[space]}]; add.u32 %sum, %sum, %x;"
    count, order = dice.randint(2, 3), dice.choice((1, -1))
    read = dice.choice((read, s.only("%zero", read), s.unless(f"setp.ne.u32 %p, %role, {count - 1};", read)))
    between, last = (dice.right([s.CTA_BARRIER], [], [s.WARP_BARRIER]) for _ in range(2))

    def role(copies):
        write = clear(space, dice.right(value, "%value", 5), dice.flip(0.3))
        loop = [*[read, *between, write][::order], *last]
        return Role(dice.choice((1, 2)), loop=deepcopy(loop), after=[write] * dice.flip(), copies=copies)

    roles = [role(count)] if dice.flip(0.3) else [role(1) for _ in range(count)]
    return Program("same values", roles, [clear(space, 0), s.CTA_BARRIER], trips=dice.trips(3))
