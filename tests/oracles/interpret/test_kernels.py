"""The interpreter alone on whole kernels, with inputs that reach their faults."""

import math
import tomllib

import pytest
import support
from interpreting import MODELS, witness_for

from fenceproof.launch import read_spec, resolve_launch
from fenceproof.oracles.interpret import run
from fenceproof.oracles.interpret.schedule import Policy
from fenceproof.ptx import kernel_of, parse
from fenceproof.results import Value, Witness

CASES = support.cases("basics")
PRODUCTION = sorted(path.parent for path in support.shared("production").glob("*/mutants.toml"))
# Each free parameter takes the allowed value nearest to this one.
CASE_INPUTS = {
    "fence-skipped-by-empty-loop": 0,
    "expect-tx-counts-skipped-copy": 0,
    "layout-outgrows-shared": 128,
    "sequence-number-wraps": 1025,
}
PRODUCTION_INPUTS = {"cub_sm80_device_scan": 11520, "cutlass_sm90_pingpong": 576}
SECOND_CTA = ("triton_sm90_device_descriptors",)


def errors(text, folder, wanted, policy, sought=()):
    module = parse(text, "k.ptx")
    kernel = kernel_of(module, max(module.entries, key=lambda entry: len(entry.instructions)))
    launch = resolve_launch(kernel, read_spec(folder / "spec.toml"))
    values = [Value(key, p.size, max(p.low, min(p.high, wanted))) for key, p in launch.params.items() if not p.buffer]
    some = tuple((x, 0, 0) for x in range(max(launch.cluster[0], 1 + (folder.name in SECOND_CTA))))
    ctas = witness_for(launch).ctas if math.prod(launch.grid) <= 4 else some
    cancelled = tuple((x * launch.cluster[0], 0, 0) for x in (1, 2, 3))
    witness = Witness(launch.grid, ctas, tuple(values), cancelled=cancelled)

    def enough(violation):
        return violation.severity == "error" and violation.kind in sought

    seen = run(kernel, launch, MODELS["default"], witness, policy=policy, until=enough)
    return {violation.kind for violation in seen if violation.severity == "error"}


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_case(folder):
    wanted, kinds = CASE_INPUTS.get(folder.name, 5), tomllib.loads((folder / "case.toml").read_text())["kinds"]
    assert errors((folder / "bug.ptx").read_text(), folder, wanted, Policy()) & set(kinds)
    assert not errors((folder / "fixed.ptx").read_text(), folder, wanted, Policy())


@pytest.mark.parametrize("folder", PRODUCTION, ids=lambda folder: folder.name)
def test_production_kernel_and_its_mutants(folder):
    text, wanted = (folder / "kernel.ptx").read_text(), PRODUCTION_INPUTS.get(folder.name, 320)
    assert not errors(text, folder, wanted, Policy())
    for mutant in tomllib.loads((folder / "mutants.toml").read_text())["mutant"]:
        lines = text.split("\n")
        for edit in mutant["edits"]:
            lines[edit["line"] - 1] = lines[edit["line"] - 1].replace(edit["old"], edit["new"], 1)
        kinds = set(mutant["kinds"])
        assert errors("\n".join(lines), folder, wanted, Policy(reluctant=True), kinds) & kinds, mutant["name"]
