import pytest
import support
from interpreting import finish

STORE = "wmma.store.d.sync.aligned.row.m16n16k16.global.f32 [%rd0], {%f0, %f1, %f2, %f3, %f4, %f5, %f6, %f7}, 8;"


@pytest.mark.parametrize(("spec", "kinds"), [("", []), ("[params]\n0 = { buffer = 4096 }", ["data-race"])])
def test_rows_overlap_only_where_stores_are_not_assumed_apart(spec, kinds):
    text = support.kernel_text("ld.param.u64 %rd0, [out];" + STORE, params=".param .u64 out")
    assert sorted({violation.kind for violation in finish(text, spec).log.violations()}) == kinds
