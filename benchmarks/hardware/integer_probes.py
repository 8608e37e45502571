"""Integer instructions to try, their operands, and a kernel that runs one on each thread's operands."""

from itertools import product
from random import Random

NAMES = "abce"  # of the operands; the result is %d
AMOUNT, DIVISOR = "amount", "divisor"  # 32 bits, mostly small; never zero
TYPES = [f"{sign}{bits}" for sign in "us" for bits in (16, 32, 64)]


def _bits(type):
    return int(type[1:])


def _plain(opcode, result, *operands, extra=""):
    return f"{opcode} %d, {', '.join('%' + name for name in NAMES[: len(operands)])}{extra};", result, operands


def _arithmetic():
    for type in TYPES:
        n = _bits(type)
        for name in ("add", "sub", "mul.lo", "mul.hi", "min", "max"):
            yield _plain(f"{name}.{type}", n, n, n)
        for name in ("mad.lo", "mad.hi", "sad"):
            yield _plain(f"{name}.{type}", n, n, n, n)
        for name in ("div", "rem"):
            yield _plain(f"{name}.{type}", n, n, (DIVISOR, n))
        yield _plain(f"shr.{type}", n, n, AMOUNT)
        if n < 64:
            yield _plain(f"mul.wide.{type}", 2 * n, n, n)
            yield _plain(f"mad.wide.{type}", 2 * n, n, n, 2 * n)
        if type[0] == "s":
            yield from (_plain(f"{name}.{type}", n, n) for name in ("abs", "neg"))
    yield from (_plain(name, 32, 32, 32) for name in ("add.sat.s32", "sub.sat.s32", "min.relu.s32", "max.relu.s32"))
    yield _plain("mad.hi.sat.s32", 32, 32, 32, 32)
    for half, type in product(("lo", "hi"), ("u32", "s32")):
        yield _plain(f"mul24.{half}.{type}", 32, 32, 32)
        yield _plain(f"mad24.{half}.{type}", 32, 32, 32, 32)
    for n in (32, 64):
        for first, second in (("add.cc", "addc"), ("sub.cc", "subc")):
            yield f"{first}.u{n} %d, %a, %b; {second}.u{n} %d, %c, %e;", n, (n, n, n, n)
        yield f"mad.lo.cc.u{n} %d, %a, %b, %c; madc.hi.u{n} %d, %a, %b, %e;", n, (n, n, n, n)


def _bitwise():
    for n in (16, 32, 64):
        yield from (_plain(f"{name}.b{n}", n, n, n) for name in ("and", "or", "xor"))
        yield from (_plain(f"{name}.b{n}", n, n) for name in ("not", "cnot"))
        yield from (_plain(f"{name}.b{n}", n, n, AMOUNT) for name in ("shl", "shr"))
        yield _plain(f"selp.b{n}", n, n, n, 1)
        yield _plain(f"slct.b{n}.s32", n, n, n, 32)
    for n in (32, 64):
        yield from (_plain(f"{name}.b{n}", 32, n) for name in ("popc", "clz"))
        yield _plain(f"brev.b{n}", n, n)
        yield _plain(f"bfi.b{n}", n, n, n, AMOUNT, AMOUNT)
        for sign in "us":
            yield _plain(f"bfe.{sign}{n}", n, n, AMOUNT, AMOUNT)
            yield from (_plain(f"{name}.{sign}{n}", 32, n) for name in ("bfind", "bfind.shiftamt"))
        half = n // 2
        yield f"mov.b{n} %d, {{%a, %b}};", n, (half, half)
        yield f"mov.b{n} {{_, %d}}, %a;", half, (n,)
    for mode in ("clamp", "wrap"):
        yield from (_plain(f"shf.{side}.{mode}.b32", 32, 32, 32, AMOUNT) for side in "lr")
        yield from (_plain(f"szext.{mode}.{type}", 32, 32, AMOUNT) for type in ("u32", "s32"))
        yield _plain(f"bmsk.{mode}.b32", 32, AMOUNT, AMOUNT)
    yield from (
        _plain(f"prmt.b32{mode}", 32, 32, 32, 32) for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16")
    )
    yield from (_plain("lop3.b32", 32, 32, 32, 32, extra=f", {table}") for table in (0x1A, 0x96, 0xCA, 0xE8))


def _comparisons():
    for type, test in product(TYPES, ("eq", "ne", "lt", "le", "gt", "ge")):
        yield _plain(f"setp.{test}.{type}", 1, _bits(type), _bits(type))
    yield from (_plain(f"setp.{test}.u32", 1, 32, 32) for test in ("lo", "ls", "hi", "hs"))
    for logic in ("and", "or", "xor"):
        yield _plain(f"{logic}.pred", 1, 1, 1)
        yield f"setp.lt.{logic}.s32 %d, %a, %b, !%c;", 1, (32, 32, 1)
        yield f"{{ .reg .pred %q; setp.lt.{logic}.s32 %q|%d, %a, %b, %c; }}", 1, (32, 32, 1)
    yield _plain("not.pred", 1, 1)
    yield _plain("set.lt.u32.s32", 32, 32, 32)


def _conversions():
    types = ["u8", "s8", *TYPES]
    for to, source in product(types, types):
        result, operand = max(16, _bits(to)), max(16, _bits(source))
        yield _plain(f"cvt.{to}.{source}", result, operand)
        fits = _bits(to) >= _bits(source) if to[0] == source[0] else to[0] == "s" and _bits(to) > _bits(source)
        if not fits:
            yield _plain(f"cvt.sat.{to}.{source}", result, operand)


def _collectives():
    """A group of 32 rows is one warp."""
    for mode in ("up", "down", "bfly", "idx"):
        for clamp in (0, 0x1F, 0x181F, 0x1000):
            yield _plain(f"shfl.sync.{mode}.b32", 32, 32, AMOUNT, extra=f", {clamp}, -1")
        yield f"{{ .reg .b32 %t; shfl.sync.{mode}.b32 %t|%d, %a, %b, %c, -1; }}", 1, (32, AMOUNT, 32)
    yield _plain("vote.sync.ballot.b32", 32, 1, extra=", -1")
    yield from (_plain(f"vote.sync.{mode}.pred", 1, 1, extra=", -1") for mode in ("all", "any", "uni"))
    yield _plain("match.any.sync.b32", 32, AMOUNT, extra=", -1")
    for name in ("add.u32", "min.s32", "max.s32", "min.u32", "max.u32", "and.b32", "or.b32", "xor.b32"):
        yield _plain(f"redux.sync.{name}", 32, 32, extra=", -1")
    yield "{ .reg .pred %q; elect.sync %d|%q, -1; }", 32, ()


def probes():
    """(code, bits of the result, kinds of the operands)"""
    return [*_arithmetic(), *_bitwise(), *_comparisons(), *_conversions(), *_collectives()]


def width(kind):
    return 32 if kind == AMOUNT else kind[1] if isinstance(kind, tuple) else kind


def operands(code, kinds, count):
    dice = Random(code)

    def draw(kind):
        bits = width(kind)
        if kind == AMOUNT and dice.random() < 0.9:
            return dice.choice(
                (dice.randrange(33), dice.randrange(70), dice.choice((0, 31, 32, 63, 64, 255, 256, 257)))
            )
        edge = (1 << dice.choice((0, 7, 8, 15, 16, 23, 24, 31, 32, 63, bits - 1, bits))) + dice.randint(-2, 1)
        value = dice.choice((edge, -edge, dice.getrandbits(bits), dice.getrandbits(dice.randint(1, bits)))) % (
            1 << bits
        )
        return value or int(isinstance(kind, tuple))

    return [[draw(kind) for kind in kinds] for _ in range(count)]


def kernel(name, code, result, widths):
    """Thread i reads four 64-bit words at `rows + 32 i`, and writes one at `results + 8 i`."""
    lines = [
        f".visible .entry {name}(.param .u64 rows, .param .u64 results)\n{{",
        ".reg .b32 %i, %j, %n; .reg .b64 %from, %to, %w;",
        "mov.u32 %i, %tid.x; mov.u32 %j, %ctaid.x; mov.u32 %n, %ntid.x; mad.lo.u32 %i, %j, %n, %i;",
        "ld.param.u64 %from, [rows]; mad.wide.u32 %from, %i, 32, %from;",
        "ld.param.u64 %to, [results]; mad.wide.u32 %to, %i, 8, %to;",
    ]
    for register, bits in (*zip(NAMES, widths, strict=False), ("d", result)):
        lines.append(f".reg .{'pred' if bits == 1 else f'b{bits}'} %{register};")
    for position, (register, bits) in enumerate(zip(NAMES, widths, strict=False)):
        narrow = f"setp.ne.u64 %{register}, %w, 0;" if bits == 1 else f"cvt.u{bits}.u64 %{register}, %w;"
        lines.append(f"ld.global.u64 %w, [%from+{8 * position}]; {narrow}")
    widen = "selp.u64 %w, 1, 0, %d;" if result == 1 else f"cvt.u64.u{result} %w, %d;"
    return "\n".join([*lines, code, widen, "st.global.u64 [%to], %w;", "ret;\n}\n"])
