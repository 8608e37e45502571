"""Each axiom of the memory model forbids an outcome that a near twin allows."""

import csv
from itertools import zip_longest

import pytest
import support

from fenceproof.model import load_model
from fenceproof.oracles.litmus import decide, parse_test, read_test

ALIASES = "y @ generic aliases x; s @ surface aliases x; t @ texture aliases x; u @ texture aliases y;"


def litmus(condition, *threads, state="", ctas=None):
    """Each thread is a string of instructions, parted by semicolons. By default it has a CTA of its own."""
    headings = [f"P{i}@cta {(ctas or range(len(threads)))[i]},gpu 0" for i in range(len(threads))]
    rows = zip_longest(
        *([heading, *thread.split(";")] for heading, thread in zip(headings, threads, strict=True)), fillvalue=""
    )
    return f"PTX test\n{{ {state} }}\n" + "".join(" | ".join(row) + " ;\n" for row in rows) + condition


def holds(*arguments, model="default", **options):
    return decide(parse_test(litmus(*arguments, **options)), load_model(model)).holds


STALE = "exists (1:r0 == 1 /\\ 1:r1 == 0)"
BOTH_MISS = "exists (0:r0 == 0 /\\ 1:r0 == 0)"
# The condition, threads with HERE in them, what forbids the outcome there, and what allows it.
TWINS = {
    "release": (STALE, ["st.weak x, 1; st.HERE.gpu f, 1", "ld.acquire.gpu r0, f; ld.weak r1, x"], "release", "relaxed"),
    "acquire": (STALE, ["st.weak x, 1; st.release.gpu f, 1", "ld.HERE.gpu r0, f; ld.weak r1, x"], "acquire", "relaxed"),
    "scope": (STALE, ["st.weak x, 1; st.release.HERE f, 1", "ld.acquire.gpu r0, f; ld.weak r1, x"], "gpu", "cluster"),
    "fence scope": (
        STALE,
        ["st.weak x, 1; fence.acq_rel.HERE; st.volatile f, 1", "ld.acquire.gpu r0, f; ld.weak r1, x"],
        "sys",
        "cta",
    ),
    "read after read": (STALE, ["st.relaxed.gpu x, 1", "ld.HERE r0, x; ld.weak r1, x"], "relaxed.gpu", "weak"),
    "fence.sc": (
        BOTH_MISS,
        ["st.weak x, 1; fence.HERE.gpu; ld.weak r0, y", "st.weak y, 1; fence.sc.gpu; ld.weak r0, x"],
        "sc",
        "acq_rel",
    ),
    "atomicity": ("exists (x == 1)", ["atom.relaxed.HERE.add r0, x, 1", "red.relaxed.gpu.add x, 1"], "gpu", "cta"),
    "thin air": (
        "exists (0:r0 == 1 /\\ 1:r0 == 1)",
        ["ld.weak r0, x; st.weak y, HERE", "ld.weak r0, y; st.weak x, r0"],
        "r0",
        "1",
    ),
    "control dependency": (
        "exists (0:r0 == 1 /\\ 1:r0 == 1)",
        ["ld.weak r0, x; HERE; st.weak y, 1; END:", "ld.weak r0, y; st.weak x, r0"],
        "beq r0, 0, END",
        "ld r1, 0",
    ),
    "release sequence": (
        "exists (1:r0 == 2 /\\ 1:r1 == 0)",
        ["st.weak x, 1; st.release.gpu f, 1", "ld.acquire.gpu r0, f; ld.weak r1, x", "HERE"],
        "atom.relaxed.gpu.cas r0, f, 1, 2",
        "ld.relaxed.gpu r0, f; add r0, r0, 1; st.relaxed.gpu f, r0",
    ),
    "spin": (
        "exists (1:r1 == 0)",
        ["st.weak x, 1; st.release.gpu f, 1", "L: ld.acquire.gpu r0, f; beq r0, HERE, L; ld.weak r1, x"],
        "0",
        "2",
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_axiom(name):
    condition, threads, forbids, allows = TWINS[name]
    answers = [holds(condition, *(thread.replace("HERE", text) for thread in threads)) for text in (forbids, allows)]
    assert answers == [False, True]


@pytest.mark.parametrize(
    ("thread", "fresh"),
    [
        ("st.weak x, 1; ld.weak r0, y", False),
        ("st.weak x, 1; fence.proxy.alias; ld.weak r0, y", True),
        ("sust.weak s, 1; suld.weak r0, s", True),
        ("sust.weak s, 1; fence.proxy.surface; tld.weak r0, t", False),
        ("sust.weak s, 1; fence.proxy.surface; fence.proxy.texture; tld.weak r0, t", True),
        ("sust.weak s, 1; fence.proxy.texture; fence.proxy.surface; tld.weak r0, t", False),
        ("st.weak x, 1; fence.proxy.texture; tld.weak r0, u", False),
        ("st.weak x, 1; fence.proxy.alias; fence.proxy.texture; tld.weak r0, u", True),
    ],
)
def test_proxies_need_their_fences_in_order(thread, fresh):
    assert holds("forall (0:r0 == 1)", thread, state=ALIASES) is fresh


def test_a_proxy_fence_serves_its_own_cta():
    threads = "st.weak x, 1; fence.proxy.texture; st.release.gpu f, 1", "ld.acquire.gpu r0, f; tld.weak r1, t"
    assert [holds(STALE, *threads, state=ALIASES, ctas=ctas) for ctas in ((0, 0), (0, 1))] == [False, True]


def test_the_model_file_says_what_a_fence_joins(tmp_path):
    bridge = 'name = "alias-fence"\nfence = "fence.proxy.alias"\nproxies = ["generic", "alias"]\nspaces = []'
    (tmp_path / "m.toml").write_text(f"format = 1\n[[bridge]]\n{bridge}\n")
    thread = "st.weak x, 1; fence.proxy.alias; ld.weak r0, y"
    assert holds("forall (0:r0 == 1)", thread, state=ALIASES, model=str(tmp_path / "m.toml")) is False


@pytest.mark.parametrize(
    ("writer", "reader", "ordered"),
    [
        ("bar.cta.sync 1", "bar.cta.sync 1", True),
        ("bar.cta.arrive 1", "bar.cta.sync 1", True),
        ("bar.cta.sync 1", "bar.cta.arrive 1", False),
        ("bar.cta.sync 1", "bar.cta.sync 2", False),
        ("bar.cta.sync 1, 1", "bar.cta.sync 1, 2", False),
        ("bar.cta.sync 1, 1, 2", "bar.cta.sync 1, 1, 2", True),
        ("bar.cta.sync 1, 1, 1", "bar.cta.sync 1, 1, 1", False),
    ],
)
def test_barriers(writer, reader, ordered):
    assert holds("forall (1:r0 == 1)", f"st.weak x, 1; {writer}", f"{reader}; ld.weak r0, x", ctas=(0, 0)) is ordered


def test_the_second_use_of_a_barrier_meets_the_second():
    writer = "bar.cta.sync 1; st.weak x, 1; bar.cta.sync 1"
    assert holds("exists (1:r0 == 0)", writer, "bar.cta.sync 1; ld.weak r0, x; bar.cta.sync 1", ctas=(0, 0))
    assert not holds("exists (1:r0 == 0)", writer, "bar.cta.sync 1; bar.cta.sync 1; ld.weak r0, x", ctas=(0, 0))


@pytest.mark.parametrize(
    "other", ["bar.cta.sync 2; bar.cta.sync 1", "ld.weak r0, x; beq r0, 0, END; bar.cta.sync 1; END:"]
)
def test_a_test_that_hangs_has_no_execution(other):
    assert holds("exists (true)", "bar.cta.sync 1; bar.cta.sync 2", other, ctas=(0, 0)) is False


def test_quantifiers():
    threads = "st.weak x, 1", "ld.weak r0, x"
    assert [holds(f"{word} (1:r0 = 1)", *threads) for word in ("exists", "~exists", "forall")] == [True, False, False]
    assert holds("forall (1:r0 = 1 \\/ ~(P1:r0 != 0))", *threads)


def test_a_counting_loop_is_followed_to_its_bound_and_no_further():
    loop = "L: red.relaxed.gpu.add x, 2; add r0, r0, 1; blt r0, {}, L"
    assert holds("forall (x == 6)", loop.format(3)) is True
    decision = decide(parse_test(litmus("forall (x == 20)", loop.format(10))), load_model())
    assert decision.holds is None and "loop" in decision.reason


def test_a_timeout_decides_nothing():
    assert decide(parse_test(litmus("exists (x == 0)", "st.weak x, 1")), load_model(), deadline=1e-9).holds is None


def test_the_published_results():
    folder, model = support.shared("litmus"), load_model()
    with (folder / "expected.csv").open() as table:
        expected = {row["file"]: row["holds"] == "1" for row in csv.DictReader(table)}
    assert expected
    assert {file: decide(read_test(folder / file), model).holds for file in expected} == expected
