"""Kernels that show which bytes of shared memory an instruction touches. Offsets count from a multiple of 1024."""

from itertools import product
from random import Random

TILE = 16384  # bytes that ldmatrix, stmatrix and tensor copies work in
OPERAND = 65536  # bytes in which a wgmma operand is sought
OTHER = 32768  # bytes for the other operand
POISON = 0xFFFFFFFF
SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
BEGIN = """
.reg .pred %p; .reg .b32 %t, %n, %base, %i, %a, %v, %r<4>; .reg .b64 %g, %h;
mov.u32 %t, %tid.x; mov.u32 %n, %ntid.x; mov.u32 %base, pool; add.u32 %base, %base, 1023; and.b32 %base, %base, -1024;
"""


def _each_word(size, body):
    """`body` has the byte offset in %i and the shared address in %a."""
    step = f"mad.lo.u32 %i, %n, 4, %i; setp.lt.u32 %p, %i, {size};"
    return f"{{ mul.lo.u32 %i, %t, 4; next: add.u32 %a, %base, %i; {body} {step} @%p bra next; }}"


def _dump(size):
    copy = "ld.shared.u32 %v, [%a]; ld.param.u64 %g, [out]; mad.wide.u32 %g, %i, 1, %g; st.global.u32 [%g], %v;"
    return f"bar.sync 0; {_each_word(size, copy)}"


def _entry(name, params, *body):
    return f".visible .entry {name}({params})\n{{{BEGIN}" + "\n".join(body) + "\nret;\n}\n"


def matrix_probes():
    dice = Random(0)
    for name, count, transposed in product(("ldmatrix", "stmatrix"), (1, 2, 4), ("", ".trans")):
        rows = [16 * row for row in dice.sample(range(128), 32)]
        yield {"opcode": f"{name}.sync.aligned.m8n8.x{count}{transposed}.shared.b16", "registers": count, "rows": rows}


def matrix_kernel(name, probe):
    """A load finds its own offset in each 16-bit element. A store writes 8 * lane + element over poison."""
    registers = "{" + ", ".join(f"%r{i}" for i in range(probe["registers"])) + "}"
    row = "ld.param.u64 %g, [rows]; mad.wide.u32 %g, %t, 4, %g; ld.global.u32 %a, [%g]; add.u32 %a, %a, %base;"
    if probe["opcode"].startswith("ld"):
        fill = _each_word(2048, "mad.lo.u32 %v, %i, 65537, 131072; st.shared.u32 [%a], %v;")
        results = [f"st.global.u32 [%g+{4 * i}], %r{i};" for i in range(probe["registers"])]
        work = [
            f"{probe['opcode']} {registers}, [%a];",
            "ld.param.u64 %g, [out]; mad.wide.u32 %g, %t, 16, %g;",
            *results,
        ]
    else:
        fill = _each_word(2048, f"st.shared.u32 [%a], {POISON};")
        tags = [f"mad.lo.u32 %r{i}, %t, {8 * 65537}, {2 * i * 65537 + 65536};" for i in range(4)]
        work = [*tags, f"{probe['opcode']} [%a], {registers};", _dump(2048)]
    return _entry(name, ".param .u64 rows, .param .u64 out", fill, "bar.sync 0;", row, *work)


def wgmma_probes():
    dice = Random(0)
    shapes = [("f16", n, False) for n in (8, 24, 64, 128, 256)] + [
        (type, 64, False) for type in ("bf16", "tf32", "e4m3", "u8")
    ]
    for (type, n, sparse), swizzle, operand, mn_major in product(
        [*shapes, ("f16", 64, True)], SWIZZLE_CODES, "AB", (False, True)
    ):
        if (
            (mn_major and (type not in ("f16", "bf16") or sparse))
            or (operand == "A" and n != 64)
            or (sparse and swizzle == 32)
        ):
            continue
        pitch = swizzle or 16
        for variant in range(3):
            along_k = dice.randrange(0, swizzle, 64 if sparse else 32) if swizzle and not mn_major else 0
            start = (0, 1024 + along_k, 2048 + 128 * dice.randrange(8) + along_k)[variant]
            near, far = 8 * pitch * dice.choice((1, 1, 2) if swizzle < 128 else (1,)), 8 * pitch * dice.choice((4, 5))
            leading, stride = (far, near) if swizzle and mn_major else (near, far) if swizzle == 0 else (16, near)
            yield {
                "type": type, "n": n, "sparse": sparse, "operand": operand, "mn_major": mn_major, "swizzle": swizzle,
                "start": start, "leading": leading, "stride": stride,
            }  # fmt: skip


def descriptor(probe):
    fields = probe["start"] >> 4 | probe["leading"] >> 4 << 16 | probe["stride"] >> 4 << 32
    return fields | SWIZZLE_CODES[probe["swizzle"]] << 62


def wgmma_instruction(probe, accumulators, sought, other):
    """`sought` and `other` are registers that hold descriptors."""
    type, is_a = probe["type"], probe["operand"] == "A"
    k = {"f16": 16, "bf16": 16, "tf32": 8}.get(type, 32) * (1 + probe["sparse"])
    opcode = f"wgmma.mma_async{'.sp' * probe['sparse']}.sync.aligned.m64n{probe['n']}k{k}"
    tail = [*[sought, other][:: 1 if is_a else -1], *["%v", "0"] * probe["sparse"], "0", *["1", "1"] * (type != "u8")]
    if type in ("f16", "bf16"):
        tail += [str(int(probe["mn_major"] and is_a)), str(int(probe["mn_major"] and not is_a))]
    return (
        f"{opcode}.{'s32' if type == 'u8' else 'f32'}.{type}.{type} {{{', '.join(accumulators)}}}, {', '.join(tail)};"
    )


def wgmma_kernel(name, probe):
    """CTA c makes only chunk c of the operand nonzero. Warp w sets bit w of word c if its result is not all zero."""
    accumulators = [f"%d{i}" for i in range(probe["n"] // 2)]
    chosen = f"shr.u32 %v, %i, 4; setp.eq.u32 %p, %v, %r0; setp.ge.or.u32 %p, %i, {OPERAND}, %p;"
    return _entry(
        name,
        ".param .u64 sought, .param .u64 out",
        f".reg .b32 %d<{len(accumulators)}>; mov.u32 %r0, %ctaid.x;",
        _each_word(OPERAND + OTHER, f"{chosen} selp.b32 %v, 0x3C3C3C3C, 0, %p; st.shared.u32 [%a], %v;"),
        "fence.proxy.async; bar.sync 0; shr.u32 %a, %base, 4; cvt.u64.u32 %h, %a;",
        f"ld.param.u64 %g, [sought]; add.u64 %g, %g, %h; add.u64 %h, %h, {OPERAND >> 4 | 8 << 16 | 32 << 32};",
        *(f"mov.b32 {register}, 0;" for register in accumulators),
        "mov.b32 %v, 0x44444444; wgmma.fence.sync.aligned;",
        wgmma_instruction(probe, accumulators, "%g", "%h"),
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; mov.b32 %v, 0;",
        *(f"or.b32 %v, %v, {register};" for register in accumulators),
        "setp.ne.u32 %p, %v, 0; shr.u32 %a, %t, 5; shl.b32 %a, 1, %a;",
        "ld.param.u64 %g, [out]; mad.wide.u32 %g, %r0, 4, %g; @%p red.global.or.b32 [%g], %a;",
    )


def tensor_probes():
    dice = Random(0)
    for store, swizzle, element, variant in product((False, True), SWIZZLE_CODES, (1, 2, 4), range(7)):
        unit, narrow = 16 // element, variant == 6 and swizzle > 0
        inner = (swizzle // 2 if narrow else swizzle or dice.choice((16, 48, 128, 256))) // element
        box = [inner, dice.choice((1, 3, 5, 8, 13, 16)), *[2] * (variant == 4)]
        shape = [512 // element, 24, 3][: len(box)]
        corner = [unit * dice.randrange(8), dice.randrange(8), 1][: len(box)]
        if variant in (2, 3):
            corner = [shape[0] - unit, 22] if store or variant == 2 else [-unit, -1]
        yield {
            "store": store, "swizzle": swizzle, "element": element, "box": box, "shape": shape, "corner": corner,
            "steps": [1, 2 if variant == 5 else 1, 1][: len(box)], "address": 128 * dice.randrange(8) * (variant > 0),
        }  # fmt: skip


def tensor_kernel(name, store, rank):
    """A load goes over poison. A store takes from words that hold their own offset plus 1."""
    params = ".param .u64 map, .param .u64 out, .param .u32 address, .param .u32 bytes, "
    params += ", ".join(f".param .u32 c{i}" for i in range(3))
    corner = "{" + ", ".join(f"%r{i}" for i in range(rank)) + "}"
    fill = "add.u32 %v, %i, 1;" if store else f"mov.u32 %v, {POISON};"
    begin = [
        _each_word(TILE, f"{fill} st.shared.u32 [%a], %v;"),
        f"setp.eq.u32 %p, %t, 0; add.u32 %r3, %base, {TILE}; @%p mbarrier.init.shared.b64 [%r3], 1;",
        "fence.proxy.async; bar.sync 0; ld.param.u64 %h, [map]; ld.param.u32 %a, [address]; add.u32 %a, %a, %base;",
        *(f"ld.param.u32 %r{i}, [c{i}];" for i in range(3)),
        "@!%p bra done;",
    ]
    if store:
        copy = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%h, {corner}], [%a];"
        return _entry(name, params, *begin, copy, "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;", "done:")
    return _entry(
        name,
        params,
        *begin,
        "ld.param.u32 %v, [bytes]; mbarrier.arrive.expect_tx.shared.b64 _, [%r3], %v;",
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f" [%a], [%h, {corner}], [%r3];",
        # No spin: with a wrong count of bytes the phase never completes.
        "nanosleep.u32 1000000; nanosleep.u32 1000000; mbarrier.test_wait.parity.shared.b64 %p, [%r3], 0;",
        f"selp.u32 %v, 1, 0, %p; ld.param.u64 %g, [out]; st.global.u32 [%g+{TILE}], %v;",
        "done:",
        _dump(TILE),
    )
