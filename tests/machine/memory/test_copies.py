"""Bulk reductions, tensor copies and their maps, and the source size of `cp.async`."""

import pytest
import support
from kernels import PRELUDE, PROXY_FENCE, SYNC, SYNC_WARP, expect, fill, lines, set_up, thread, wait, when
from twins import Twins

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

READY = lines(fill(1024, 32), PROXY_FENCE, SYNC)
COMMIT, DONE = "cp.async.bulk.commit_group;", "cp.async.bulk.wait_group 0;"
REDUCE = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%buffer], [%data], 128;"
STORE = "cp.async.bulk.global.shared::cta.bulk_group [%buffer], [%data+128], 128;"
PUBLISH = (
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%rd20], [%data+4096], 128;"
)
RELEASE = "fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [%rd20], 128;"
REPLACE = "tensormap.replace.tile.box_dim.global.b1024.b32 [%rd20], 1, %r7;"


def mapped(box="32, 8", swizzle=0):
    return {
        "spec": f'[[tensor_map]]\nparam = "3"\nbox = [{box}]\nelement_bytes = 4\nswizzle = {swizzle}\nshape = [64, 64]'
    }


def tensor_load(size=1024, offset=0, row=0):
    opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    return lines(expect(0, size), f"mov.u32 %r6, {row}; {opcode} [%data+{offset}], [%rd20, {{%x, %r6}}], [%bars];")


def tensor_store(row=0):
    return f"mov.u32 %r6, {row}; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd20, {{%x, %r6}}], [%data];"


def loaded(*issue, during=""):
    return lines(set_up(1), thread(0, *issue), during, wait(0))


def stored(*issue):
    return lines(READY, thread(0, *issue, COMMIT, DONE))


def small_copy(source, rest):
    return (
        f"mad.lo.u32 %r1, %tid_, 16, %data; cp.async.ca.shared.global [%r1], [{source}], 16, {rest}; cp.async.wait_all;"
    )


def poke(offset):
    return thread(1, f"st.shared.u32 [%data+{offset}], 0;")


MAP, BOUNDS, RACE, ROWS = mapped(), "out-of-bounds", "data-race", "mov.u32 %r7, 8;"
TWINS = {
    "a reduction and a store": Twins(stored(REDUCE, "HERE"), STORE, REDUCE, RACE, {}),
    "a reduction and a generic atomic": Twins(
        stored(REDUCE, COMMIT, "HERE", "red.global.add.u32 [%buffer], 1;"), "", DONE, f"{RACE} or proxy-race", {}
    ),
    "stores of all CTAs to one place": Twins(
        stored("HERE").replace("%tid_;", "%cta;"), STORE, REDUCE, RACE, {"grid": None}
    ),
    "a reduction of an unfenced source": Twins(
        stored(REDUCE).replace(PROXY_FENCE, "HERE"), "", PROXY_FENCE, "proxy-race", {}
    ),
    "a reduction past its buffer": Twins(stored(REDUCE.replace("%buffer", "%buffer+HERE")), "8080", "8064", BOUNDS, {}),
    "more bytes expected than the box has": Twins(loaded(tensor_load("HERE")), "2048", "1024", "tx-mismatch", MAP),
    "a box that sticks out signals all its bytes": Twins(
        loaded(tensor_load("HERE", row=60)), "1536", "1024", "tx-mismatch", MAP
    ),
    "a misaligned box": Twins(loaded(tensor_load(offset="HERE")), "64", "128", "misaligned", MAP),
    "a box past the end of its variable": Twins(loaded(tensor_load(offset="HERE")), "7296", "7168", BOUNDS, MAP),
    "the last word of a box": Twins(loaded(tensor_load(), during=poke("HERE")), "1020", "1024", RACE, MAP),
    "narrow rows take the width of their swizzle": Twins(
        loaded(tensor_load(512), during=poke("HERE")), "1020", "64", RACE, mapped("16, 8", 128)
    ),
    "a store at a negative coordinate": Twins(stored(tensor_store("HERE")), "-8", "60", BOUNDS, MAP),
    "two stores whose boxes overlap": Twins(stored(tensor_store(), tensor_store("HERE")), "7", "8", RACE, MAP),
    "a load of a box whose store has only been read": Twins(
        lines(READY, loaded(tensor_store(), COMMIT, "cp.async.bulk.wait_groupHERE 0;", tensor_load(offset=2048))),
        ".read",
        "",
        RACE,
        MAP,
    ),
    "a changed map with no release": Twins(
        loaded(ROWS, REPLACE, "HERE", ACQUIRE, tensor_load()), PROXY_FENCE, RELEASE, "proxy-race", MAP
    ),
    "a changed map with no acquire": Twins(
        loaded(ROWS, REPLACE, RELEASE, "HERE", tensor_load()), PROXY_FENCE, ACQUIRE, "proxy-race", MAP
    ),
    "a changed map with its fences swapped": Twins(
        loaded(ROWS, REPLACE, "HERE", tensor_load()), ACQUIRE + RELEASE, RELEASE + ACQUIRE, "proxy-race", MAP
    ),
    "an acquire of no map": Twins(
        loaded(ROWS, REPLACE, RELEASE, "mov.u64 %rd21, HERE;", ACQUIRE.replace("%rd20", "%rd21"), tensor_load()),
        "0",
        "%rd20",
        "proxy-race",
        MAP,
    ),
    "lanes that change a map each": Twins(
        when("%tid_", "lt", 2, ROWS, "mad.wide.u32 %rd21, %tid_, HERE, %buffer;", REPLACE.replace("%rd20", "%rd21")),
        "8192",
        "128",
        BOUNDS,
        {},
    ),
    "a changed box": Twins(
        loaded("mov.u32 %r7, 4;", REPLACE, RELEASE, ACQUIRE, tensor_load("HERE")), "1024", "512", "tx-mismatch", MAP
    ),
    "a map changed under a copy": Twins(loaded(ROWS, ACQUIRE, tensor_load(), "HERE", REPLACE), "", wait(0), RACE, MAP),
    "a map published before all lanes have written it": Twins(
        lines("st.shared.u32 [%mine+4096], 0;", SYNC, thread(0, "st.shared.u32 [%data+4100], 1;"), "HERE", PUBLISH),
        "",
        SYNC_WARP,
        RACE,
        {},
    ),
    "a map's source cleared while another lane may still copy it": Twins(
        lines("st.shared.u32 [%mine+4096], 0;", SYNC, PUBLISH, "HERE", "st.shared.u32 [%mine+4096], 1;"),
        "",
        SYNC_WARP,
        RACE,
        {},
    ),
    "a source size above the copy's": Twins(small_copy("%buffer", "HERE"), "20", "12", BOUNDS, {}),
    "a source that is read past its end": Twins(small_copy("%buffer+8192", "HERE"), "4", "0", BOUNDS, {}),
    "a source that is ignored": Twins(
        "setp.HERE.u32 %p1, %n, %n;" + small_copy("%buffer+8192", "%p1"), "ne", "eq", BOUNDS, {}
    ),
    "the zeros are written too": Twins(
        lines(small_copy("%buffer", 0), "HERE", "ld.shared.u32 %y, [%mine]; st.global.u32 [%own], %y;"),
        "",
        SYNC,
        RACE,
        {},
    ),
    "only the bytes of the source size are read": Twins(
        lines(thread(1, "st.global.u32 [%buffer+8], 1;"), thread(0, small_copy("%buffer", "HERE"))), "12", "8", RACE, {}
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()


@pytest.mark.parametrize("offset", ["8 * lane", "constant"])
@pytest.mark.parametrize(("size", "expected"), [(512, {"tx-mismatch"}), (1024, set())])
def test_a_map_copied_by_plain_stores_keeps_its_box(offset, size, expected):
    by_lane = "mul.wide.u32 %rd1, %tid_, 8; mov.u64 %rd2, original; add.u64 %rd2, %rd2, %rd1;"
    by_lane += "add.u64 %rd1, %rd1, %rd20;"
    by_lane += when("%tid_", "lt", 16, "ld.param.u64 %rd3, [%rd2]; st.global.u64 [%rd1], %rd3;")
    words = (f"ld.param.u64 %rd3, [original+{at}]; st.global.u64 [%rd20+{at}], %rd3;" for at in range(0, 128, 8))
    copy = thread(0, *words) if offset == "constant" else by_lane
    body = lines(PRELUDE, copy, RELEASE, SYNC, loaded(ACQUIRE, tensor_load(size)))
    params = ".param .u64 buffer, .param .u64 flags, .param .u32 n, .param .u64 map, .param .align 64 .b8 original[128]"
    spec = mapped()["spec"].replace('"3"', '"4"') + "\n[launch]\ngrid = [1, 1, 1]\n[params]\n3 = { buffer = 128 }"
    result = verify_kernel(*support.load(support.kernel_text(body, threads=32, params=params), spec), load_model())
    assert result.verdict == ("violated" if expected else "proved")
    assert {finding.kind for finding in result.findings if finding.severity == "error"} == expected
