import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

from support import SPECS, kernel_text, load

from fenceproof.inputs import collect, targets_of


def test_spec_holds_all_that_was_inferred(cli):
    shutil.copytree(SPECS / "triton", "t")
    inferred = targets_of(collect("t/kernel.ptx")[0])[0].launch
    assert cli("init", "t/kernel.ptx").exit_code == 0
    Path("t/kernel.json").unlink()
    written = targets_of(collect("t/kernel.ptx")[0])[0].launch
    assert written.assumptions[0].startswith("the spec t/kernel.toml, with block [128, 1, 1]")
    assert replace(written, assumptions=()) == replace(inferred, assumptions=())


def test_commented_lines_are_valid_once_used(cli):
    body = "ld.param.u64 %rd1, [s]; cvta.to.global.u64 %rd2, %rd1; ld.param.v2.u32 {%r1, %r2}, [s+8];"
    text = kernel_text(body, threads=None, params=".param .align 8 .b8 s[16], .param .f32 x")
    Path("k.ptx").write_text(text)
    cli("init", "k.ptx")
    launch = load(text, re.sub(r'(?m)^# (?=block|x =|")', "", Path("k.toml").read_text()))[2]
    assert [(key, bool(param.buffer)) for key, param in launch.params.items()] == [
        ((0, 0), True), ((0, 8), False), ((0, 12), False), ((1, 0), False),
    ]  # fmt: skip


def test_existing_spec_is_left_alone(cli):
    Path("k.ptx").write_text(kernel_text(""))
    Path("k.toml").write_text("mine")
    result = cli("init", "k.ptx")
    assert (result.exit_code, Path("k.toml").read_text()) == (2, "mine")
    assert "k.toml: this file exists" in result.stderr


def test_broken_ptx_leaves_no_file(cli):
    Path("k.ptx").write_text("what")
    assert (cli("init", "k.ptx").exit_code, Path("k.toml").exists()) == (2, False)


def test_one_of_several_kernels_is_named(cli):
    Path("k.ptx").write_text(kernel_text("", before=".entry other() { ret; }"))
    assert "one of 2 kernels" in cli("init", "k.ptx", "--kernel", "k").stdout
    assert '\nkernel = "k"' in Path("k.toml").read_text()


def test_each_of_several_kernels_gets_a_table_and_stays_verified(cli):
    racy = ".shared .b32 word; mov.u32 %r1, %tid.x; st.shared.u32 [word], %r1;"
    Path("k.ptx").write_text(kernel_text(racy, before=".entry first() .reqntid 64 { ret; }"))
    assert "2 of 2 kernels" in cli("init", "k.ptx").stdout
    result = cli("verify", "k.ptx", "--no-advice")
    assert result.exit_code == 1
    assert "k.toml, with block [64, 1, 1]" in result.stdout and "k.toml, with block [32, 1, 1]" in result.stdout


def test_tensor_maps_are_marked(cli):
    body = "mov.b64 %rd1, map; cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd1, {%r1}], [%r2];"
    Path("k.ptx").write_text(kernel_text(body, params=".param .u32 n, .param .align 64 .b8 map[128]"))
    cli("init", "k.ptx")
    assert "parameter map is a tensor map" in Path("k.toml").read_text()
    assert '# param = "map"\n' in Path("k.toml").read_text()


def test_maps_within_a_struct_or_behind_a_pointer_are_marked(cli):
    store = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [{}, {{%r1}}], [%r2];".format
    body = f"""mov.b64 %rd1, s; cvta.param.u64 %rd2, %rd1; add.u64 %rd3, %rd2, 256; {store("%rd3")}
        ld.param.u64 %rd4, [p]; {store("%rd4")}"""
    params = ".param .align 64 .b8 s[512], .param .u64 p, .param .align 64 .b8 plain[128]"
    Path("k.ptx").write_text(kernel_text(body, params=params))
    cli("init", "k.ptx")
    assert re.findall(r'# param = "(.*)"', Path("k.toml").read_text()) == ["s+256", "p"]


def test_it_has_the_limits_of_verify(cli, monkeypatch):
    monkeypatch.setattr("fenceproof.commands.init.parse", lambda *_: time.sleep(600))
    Path("k.ptx").write_text(kernel_text(""))
    result = cli("init", "k.ptx", "--timeout", "0.1")
    assert (result.exit_code, Path("k.toml").exists()) == (2, False)
    assert "time limit of 0.1 s ran out" in result.stderr
