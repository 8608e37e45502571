"""What a run leaves out is said, and what it cannot read is an error."""

import json
import os
from pathlib import Path

import pytest
from support import kernel_text

from fenceproof.errors import InputError
from fenceproof.inputs import collect, sources

GOOD = kernel_text("")
TWO = kernel_text("", before=".entry other() .reqntid 32 { ret; }")
METADATA = '{"name": "k", "num_warps": 1, "shared": 16}'


@pytest.fixture
def folder(cli):
    Path("d").mkdir()
    Path("d/k.ptx").write_text(GOOD)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Path("d/x.ptx").touch(),
        lambda: Path("d/x.ptx").write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda: os.symlink("gone", "d/x.ptx"),
        lambda: os.symlink("gone", "d/x"),
        lambda: os.mkfifo("d/x.ptx"),
    ],
    ids=["empty", "pointer", "broken link", "broken link to a folder", "pipe"],
)
def test_an_entry_that_cannot_be_read_fails_the_run(cli, folder, make):
    make()
    result = cli("verify", "d")
    assert (result.exit_code, "k: proved" in result.stdout, "d/x" in result.stderr) == (2, True, True)


def test_a_folder_that_cannot_be_listed_is_an_error(folder, monkeypatch):
    Path("d/locked").mkdir()
    listing = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listing(f"{path}/no" if path.endswith("locked") else path))
    with pytest.raises(InputError, match="locked"):
        collect("d")


def test_linked_folders_are_read_once(folder):
    Path("real").mkdir()
    Path("real/r.ptx").write_text(GOOD)
    os.symlink("../real", "d/linked")
    os.symlink("../d", "real/back")
    assert [source.file for source in collect("d")] == ["d/k.ptx", "d/linked/r.ptx"]


def test_what_a_folder_passes_over_is_named(cli, folder):
    Path("d/.hidden").mkdir()
    Path("d/other.cu").touch()
    Path("d/k.cu").touch()
    Path("d/library.ptx").write_text(".version 8.0\n.target sm_80\n")
    result = cli("verify", "d", "--format", "json")
    assert result.exit_code == 0
    named = [notice.split()[-1] for notice in json.loads(result.stdout)["notices"]]
    assert named == ["d/.hidden", "d/other.cu", "d/library.ptx"]


@pytest.mark.parametrize("command", [["verify", "k.ptx"], ["check"], ["skeleton", "k.ptx"], ["fix", "k.ptx"]])
def test_a_kernel_outside_the_spec_is_named(cli, command):
    Path("k.ptx").write_text(TWO)
    Path("k.toml").write_text('kernel = "k"')
    Path("fenceproof.toml").write_text('[[kernel]]\npath = "k.ptx"')
    for _ in range(2 if command == ["check"] else 1):  # the second time from the cache
        assert "1 of 2 kernels not verified, since k.toml names others: `other`" in cli(*command).stdout


def test_a_kernel_that_another_target_verifies_is_not_left_out(cli):
    Path("k.ptx").write_text(TWO)
    Path("fenceproof.toml").write_text('kernel = [{path = "k.ptx", name = "k"}, {path = "k.ptx", name = "other"}]')
    assert "note" not in cli("check").stdout


def test_a_table_that_fits_no_kernel_is_named(cli):
    Path("k.ptx").write_text(GOOD)
    Path("k.toml").write_text('kernel = [{name = "k"}, {name = "renamed"}]')
    assert json.loads(cli("verify", "k.ptx", "--format", "json").stdout)["notices"] == [
        "k.toml: no kernel fits the table for `renamed`"
    ]


def test_standard_input_past_the_limit_is_refused(cli, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", len(GOOD))
    assert cli("verify", "-", input=GOOD).exit_code == 0
    assert "larger than the limit" in cli("verify", "-", input=GOOD + "\0").stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_metadata_is_read_in_each_encoding(folder, encoding):
    Path("d/k.json").write_text(METADATA, encoding)
    assert collect("d/k.ptx")[0].metadata["shared"] == 16


@pytest.mark.parametrize("data", [b"", METADATA[:9].encode(), METADATA.encode("utf-32"), b'{"num_warps": "4"}'])
def test_metadata_that_cannot_be_read_is_an_error(folder, data):
    Path("d/k.json").write_bytes(data)
    with pytest.raises(InputError, match=r"k\.json"):
        collect("d/k.ptx")


def test_other_json_is_no_metadata(folder):
    Path("d/k.json").write_text('{"schema": 1}')
    assert collect("d/k.ptx")[0].metadata is None


@pytest.mark.parametrize("name", ["k.toml", "k.json"])
def test_a_broken_link_beside_the_ptx_is_an_error(folder, name):
    os.symlink("gone", f"d/{name}")
    with pytest.raises(InputError, match="broken link"):
        collect("d/k.ptx")
