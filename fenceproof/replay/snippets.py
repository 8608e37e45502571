"""The PTX that steering inserts. A snippet writes only its own registers and the replay's scratch memory."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

from fenceproof.replay.steering import Traffic

SETTINGS_NAME = "fenceproof_settings"
DIALS_NAME = "fenceproof_dials"
SHARED_SCRATCH = 4096 + 128  # bytes behind the kernel's dynamic shared memory, with room to align them
GLOBAL_SCRATCH = 128 << 20  # more than L2 holds
PRIMED = 128  # addresses that `prime_cache` loads
PRIME_LIST = 4096  # bytes that open the global scratch and hold those addresses
RECORDED_CTAS = 256


class Setting(IntEnum):
    """Byte offsets into a block of constants that the host fills in."""

    RECORD = 0  # host memory: a flag, the stub that ran, then a PTX line for each thread; 0 ends the kernel at once
    SCRATCH = 8
    PATIENCE = 16  # in units of 1024 ns
    STATIC_SHARED = 24
    SHARED_SCRATCH = 32  # offset into dynamic shared memory
    IS_BORROWED = 40  # there was no room for that scratch, so it lies in the kernel's own bytes
    DIGESTS = 48


def declarations(align: int = 16) -> str:
    """`align` is that of the kernel's dynamic shared memory. With less, ours would start before it."""
    return (
        f".visible .const .align 8 .b64 {SETTINGS_NAME}[{len(Setting)}];\n"
        f".extern .shared .align {align} .b8 fenceproof_dynamic[];\n"
    )


def declare_dials(count: int) -> str:
    return f".visible .const .align 4 .b32 {DIALS_NAME}[{2 * max(count, 1)}];\n"


def read_amount(dial: int) -> str:
    """Into %fp_n."""
    return f"ld.const.u32 %fp_n, [{DIALS_NAME}+{8 * dial}];"


def test_warp(dial: int) -> str:
    """Clears %fp_p in the warps that the dial leaves out."""
    return (
        f"{THREAD} shr.u32 %fp_a, %fp_a, 5; ld.const.u32 %fp_b, [{DIALS_NAME}+{8 * dial + 4}]; "
        "shr.u32 %fp_b, %fp_b, %fp_a; and.b32 %fp_b, %fp_b, 1; setp.ne.and.u32 %fp_p, %fp_b, 0, %fp_p;"
    )


def scoped(code: str) -> str:
    """Labels and registers are local to the braces, so a snippet can be used many times."""
    return f"{{ .reg .pred %fp_p, %fp_q; .reg .b32 %fp_a, %fp_b, %fp_c; .reg .b64 %fp_x, %fp_y; {code} }}"


def _setting(register: str, setting: Setting) -> str:
    return f"ld.const.b{64 if register in ('%fp_x', '%fp_y') else 32} {register}, [{SETTINGS_NAME}+{setting.value}];"


def _linear(index: str, extent: str) -> str:
    """Into %fp_a."""
    steps = (
        f"mov.u32 %fp_b, %{extent}.{axis}; mov.u32 %fp_c, %{index}.{axis}; mad.lo.u32 %fp_a, %fp_a, %fp_b, %fp_c;"
        for axis in "yx"
    )
    return f"mov.u32 %fp_a, %{index}.z; {' '.join(steps)}"


THREAD = _linear("tid", "ntid")
_NOW = "mov.u64 %fp_x, %globaltimer; shr.u64 %fp_x, %fp_x, 10; cvt.u32.u64 %fp_a, %fp_x;"
START_CLOCK = f".reg .b32 %fp_start; {scoped(f'{_NOW} mov.u32 %fp_start, %fp_a;')}"
# The first launch is empty: it makes the driver set up the kernel before a sentry occupies the GPU.
RETURN_IF_DRY = scoped(f"{_setting('%fp_x', Setting.RECORD)} setp.eq.u64 %fp_p, %fp_x, 0; @%fp_p exit;")
_UNLESS_OVERDUE = (
    f"{_NOW} sub.u32 %fp_a, %fp_a, %fp_start; {_setting('%fp_b', Setting.PATIENCE)} "
    "setp.lt.u32 %fp_p, %fp_a, %fp_b; @%fp_p bra fp_fine;"
)


def _note(line: int, threads: int) -> str:
    """Leaves the record's address in %fp_x."""
    return (
        f"{_setting('%fp_x', Setting.RECORD)} {_linear('ctaid', 'nctaid')} and.b32 %fp_a, %fp_a, {RECORDED_CTAS - 1}; "
        f"mad.wide.u32 %fp_y, %fp_a, {4 * threads}, %fp_x; {THREAD} mad.wide.u32 %fp_y, %fp_a, 4, %fp_y; "
        f"st.volatile.global.u32 [%fp_y+8], {line};"
    )


def watchdog(line: int, threads: int, passed: str = "", has_wgmma: bool = False) -> str:
    """A thread that is overdue records where it stood, and leaves. `passed` is the predicate of a finished wait."""
    shortcut = f"@{passed} bra fp_fine; " if passed else ""
    # Without this wait ptxas would place its own, and might put one after every wgmma.
    drain = "wgmma.wait_group.sync.aligned 0; " if has_wgmma else ""
    give_up = f"{_note(line, threads)} st.volatile.global.u32 [%fp_x], 1; {drain}exit;"
    return scoped(f"{shortcut}{_UNLESS_OVERDUE} {give_up} fp_fine:")


def stub(number: int) -> str:
    """The body of a function that the module only declares. It tells the host which one was called."""
    return scoped(f"{_setting('%fp_x', Setting.RECORD)} st.volatile.global.u32 [%fp_x+4], {number}; exit;")


def digest(registers: Mapping[str, int]) -> str:
    """Adds to %fp_digest. A sum does not depend on which CTA took which tile."""
    code = []
    for index, (name, bits) in enumerate(registers.items()):
        halves = {16: f"mov.b32 %fp_a, {{{name}, {name}}};", 32: f"mov.b32 %fp_a, {name};"}
        code.append(halves.get(bits, f"mov.b64 {{%fp_a, %fp_b}}, {name}; xor.b32 %fp_a, %fp_a, %fp_b;"))
        code.append(f"mad.lo.u32 %fp_digest, %fp_a, {2 * index + 3}, %fp_digest;")
    return scoped(" ".join(code))


PUBLISH_DIGEST = scoped(
    f"{THREAD} {_setting('%fp_x', Setting.DIGESTS)} mad.wide.u32 %fp_x, %fp_a, 4, %fp_x; "
    "red.relaxed.gpu.global.add.u32 [%fp_x], %fp_digest;"
)


def mark(line: int, threads: int) -> str:
    """A hardware barrier has no loop to watch, so a thread notes the line before it and 0 after it."""
    return scoped(_note(line, threads))


def poison(word: int, threads: int, proxy_fence: bool) -> str:
    """Its fence and barrier come before every instruction of the kernel, so they order none of them."""
    return scoped(
        f"{THREAD} mov.u32 %fp_c, fenceproof_dynamic; {_setting('%fp_b', Setting.STATIC_SHARED)} "
        "sub.u32 %fp_b, %fp_c, %fp_b; add.u32 %fp_b, %fp_b, 3; and.b32 %fp_b, %fp_b, -4; "
        "mad.lo.u32 %fp_a, %fp_a, 4, %fp_b; "
        "mov.u32 %fp_b, %dynamic_smem_size; add.u32 %fp_c, %fp_c, %fp_b; and.b32 %fp_c, %fp_c, -4; "
        f"fp_fill: setp.lt.u32 %fp_p, %fp_a, %fp_c; @%fp_p st.volatile.shared.u32 [%fp_a], {word}; "
        f"add.u32 %fp_a, %fp_a, {4 * threads}; @%fp_p bra fp_fill; "
        f"{'fence.proxy.async.shared::cta; ' if proxy_fence else ''}barrier.sync 0;"
    )


def _pause() -> str:
    """For %fp_c cycles. The volatile load makes ptxas yield to the warp's other lanes, as in a spin."""
    return (
        f"{_setting('%fp_x', Setting.SCRATCH)} mov.u32 %fp_a, %clock; fp_pause: nanosleep.u32 64; "
        "ld.volatile.global.u32 %fp_b, [%fp_x]; setp.ne.u32 %fp_p, %fp_b, 1; mov.u32 %fp_b, %clock; "
        "sub.u32 %fp_b, %fp_b, %fp_a; setp.lt.and.u32 %fp_p, %fp_b, %fp_c, %fp_p; @%fp_p bra fp_pause;"
    )


def delay() -> str:
    """For %fp_n cycles."""
    return scoped(f"mov.u32 %fp_c, %fp_n; {_pause()}")


def jitter() -> str:
    """One time in four, a warp pauses for up to %fp_n cycles. Lanes that run together read one clock, and agree."""
    return scoped(
        "mov.u32 %fp_a, %clock; mul.lo.u32 %fp_a, %fp_a, 0x9E3779B1; setp.ge.u32 %fp_p, %fp_a, 0x40000000; "
        f"@%fp_p bra fp_calm; shl.b32 %fp_c, %fp_n, 2; mul.hi.u32 %fp_c, %fp_a, %fp_c; {_pause()} fp_calm:"
    )


def prime_cache() -> str:
    """Pulls the listed addresses into L1, where a later weak load can find them stale."""
    return scoped(
        f"{_setting('%fp_x', Setting.SCRATCH)} mov.u32 %fp_a, 0; mov.u32 %fp_c, 0; "
        "fp_next: ld.global.nc.u64 %fp_y, [%fp_x]; ld.global.ca.u32 %fp_b, [%fp_y]; xor.b32 %fp_c, %fp_c, %fp_b; "
        f"add.u64 %fp_x, %fp_x, 8; add.u32 %fp_a, %fp_a, 1; setp.lt.u32 %fp_p, %fp_a, {PRIMED}; @%fp_p bra fp_next; "
        "and.b32 %fp_c, %fp_c, 1; nanosleep.u32 %fp_c;"  # a use, or ptxas would drop the loads
    )


def prime_parameter(name: str, offset: int) -> str:
    """For a tensor map that is passed by value."""
    return scoped(f"mov.b64 %fp_x, {name}; cvta.param.u64 %fp_x, %fp_x; {prime_map(f'[%fp_x+{offset}]')}")


def prime_map(address: str) -> str:
    """Pulls a tensor map into the copy unit's cache before the kernel changes it."""
    return f"prefetch.tensormap {address};"


# The 32 lanes hit one bank of shared memory, or 32 lines of global memory, so each store takes 32 turns.
_STORES: dict[Traffic, str] = {
    "shared stores": "st.volatile.shared.u32 [%fp_b+{offset}], %fp_a;",
    "shared atomics": "red.relaxed.cta.shared.xor.b32 [%fp_b+{offset}], %fp_a;",  # with 0, which ptxas cannot know
    "global stores": "st.volatile.global.u32 [%fp_x+{offset}], %fp_a;",
}
ACCUMULATORS: dict[Traffic, int] = {"wgmma": 128, "narrow wgmma": 64}  # registers of each thread
NEEDS_SHARED_SCRATCH = ("shared stores", "shared atomics", *ACCUMULATORS)
# Never runs, but ptxas cannot know that, and so keeps the products.
USE_ACCUMULATORS = scoped(
    f"{_setting('%fp_x', Setting.RECORD)} setp.ne.u64 %fp_p, %fp_x, 1; @%fp_p bra fp_unused; "
    "st.global.f32 [%fp_x], %fp_acc0; fp_unused:"
)
# Scratch memory: %fp_y is the SM's and %fp_x the thread's, in global memory; %fp_c the CTA's and %fp_b the lane's.
_SCRATCH_ADDRESSES = (
    f"{THREAD} mov.u32 %fp_b, %smid; and.b32 %fp_b, %fp_b, 255; {_setting('%fp_x', Setting.SCRATCH)} "
    f"add.u64 %fp_x, %fp_x, {PRIME_LIST}; mad.wide.u32 %fp_y, %fp_b, {128 << 10}, %fp_x; "
    "mad.wide.u32 %fp_x, %fp_a, 128, %fp_y; "
    f"mov.u32 %fp_c, fenceproof_dynamic; {_setting('%fp_b', Setting.SHARED_SCRATCH)} add.u32 %fp_c, %fp_c, %fp_b; "
    "add.u32 %fp_c, %fp_c, 127; and.b32 %fp_c, %fp_c, -128; "
    "and.b32 %fp_b, %fp_a, 31; mad.lo.u32 %fp_b, %fp_b, 128, %fp_c;"
)


def declare_accumulators(count: int) -> str:
    return f".reg .f32 %fp_acc<{count}>; " + " ".join(f"mov.f32 %fp_acc{i}, 0f00000000;" for i in range(count))


def traffic(kind: Traffic, count: int | str) -> str:
    """Slow instructions whose results nobody waits for. What the thread issues next queues behind them."""
    if kind in ACCUMULATORS:
        registers = ", ".join(f"%fp_acc{i}" for i in range(ACCUMULATORS[kind]))
        opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * ACCUMULATORS[kind]}k16.f32.f16.f16"
        descriptor = "bfe.u32 %fp_c, %fp_c, 4, 14; cvt.u64.u32 %fp_y, %fp_c;"
        burst = descriptor + f" {opcode} {{{registers}}}, %fp_y, %fp_y, 1, 1, 1, 0, 0;" * int(count)
    elif kind == "bulk prefetches":
        size = int(count) << 10  # the unit's queue is short, so larger copies keep it busy for longer, not more
        burst = " ".join(f"cp.async.bulk.prefetch.L2.global [%fp_y+{i * size}], {size};" for i in range(8))
    else:
        burst = f"{_setting('%fp_a', Setting.IS_BORROWED)} setp.ne.u32 %fp_q, %fp_a, 0; shr.u32 %fp_a, %fp_a, 1; "
        if kind == "shared stores":  # borrowed bytes must keep their values
            burst += f"@%fp_q bra fp_keep; {_queue(kind, count)} bra fp_done; "
            burst += f"fp_keep: {_queue('shared atomics', count)} fp_done:"
        else:
            burst += _queue(kind, count)
    return scoped(f"{_SCRATCH_ADDRESSES} {burst}")


def _queue(kind: Traffic, count: int | str) -> str:
    """A loop, since in a straight line ptxas would move the kernel's own access ahead of the stores."""
    stores = " ".join(_STORES[kind].format(offset=16 * i) for i in range(8))
    return (
        f'{{ mov.u32 %fp_c, {count}; fp_more: .pragma "nounroll"; {stores} '
        "sub.s32 %fp_c, %fp_c, 8; setp.gt.s32 %fp_p, %fp_c, 0; @%fp_p bra fp_more; }"
    )
