import re
from pathlib import Path
from typing import get_args

import pytest

from fenceproof.errors import InputError
from fenceproof.model import Ruling, load_model

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
NARROW_FENCE = "fence.proxy.async.shared::cta"
BRIDGE = f'format = 1\n[[bridge]]\nname = "ours"\nfence = "{NARROW_FENCE}"\nproxies = ["generic", "async"]\n'


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        path = tmp_path / "team.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_model(str(path))

    return load_text


def test_default_is_nowhere_harsher_than_strict():
    default, strict, harshness = load_model("default"), load_model("strict"), get_args(Ruling).index
    assert default.bridges == strict.bridges
    assert default.rulings.keys() == strict.rulings.keys()
    assert default.rulings != strict.rulings
    assert [
        name for name, ruling in default.rulings.items() if harshness(ruling) > harshness(strict.rulings[name])
    ] == []


def test_a_stored_file_of_format_1_opens():
    model = load_model(str(Path(__file__).with_name("user-format-1.toml")))
    assert model.name == "user-format-1"
    assert model.rulings == {**load_model("default").rulings, "exit-with-copy-in-flight": "error"}
    assert model.spaces_bridged(NARROW_FENCE, "async") == {"shared::cta", "shared::cluster"}


def test_a_file_extends_strict_unless_it_says_otherwise(load):
    assert load("format = 1").rulings == load_model("strict").rulings


def test_a_byte_order_mark_and_crlf_make_no_difference(load):
    assert load('\ufeffformat = 1\r\nextends = "default"\r\n').rulings == load_model("default").rulings


@pytest.mark.parametrize(("name", "spaces"), [("ours", {"shared::cta", "global"}), ("async-fence-shared", {"global"})])
def test_a_bridge_replaces_only_that_of_its_name(load, name, spaces):
    model = load(BRIDGE.replace("ours", name) + 'spaces = ["global"]')
    assert model.spaces_bridged(NARROW_FENCE, "async") == spaces
    assert model.spaces_bridged(NARROW_FENCE, "alias") == set()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "`format` must be 1"),
        ("format = 2", "`format` must be 1"),
        ("format = 1\n[pattern", "team.toml:2: this is not valid TOML"),
        ("x = " + "[" * 5000, "limit of 32"),
        ("format = 1\nextends = default\n", "team.toml:2:"),
        ('format = 1\nextends = "lax"', "`extends` must be one of: default, strict"),
        ("format = 1\n[patterns]", "unknown key `patterns`"),
        ('format = 1\n[pattern.typo]\nruling = "fine"', "unknown pattern `typo`"),
        ('format = 1\n[pattern.same-value-writes]\nruling = "ok"', "must be one of: fine, warning, error"),
        ("format = 1\n[pattern.same-value-writes]", "lacks the key 'ruling'"),
        (BRIDGE, "lacks the key 'spaces'"),
        (BRIDGE + 'spaces = "global"', "must be a list of: global, shared::cluster, shared::cta"),
        (BRIDGE + 'spaces = ["shared"]', "must be a list of: global, shared::cluster, shared::cta"),
        ("format = 1\npattern = 3", "under `[pattern.NAME]`"),
        ('format = 1\n[bridge]\nname = "ours"', "under `[[bridge]]`"),
        ('format = 1\nextends = ["strict"]', "`extends` must be one of"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, text, cause):
    with pytest.raises(InputError) as refusal:
        load(text)
    assert refusal.value.file.endswith("team.toml")
    assert cause in str(refusal.value)


def test_an_unknown_name_lists_the_shipped_models():
    with pytest.raises(InputError, match=r"stirct: no such model.*default, strict"):
        load_model("stirct")


def test_the_manual_gives_both_rulings_of_every_pattern():
    rows = re.findall(r"^\| `([\w-]+)` \| (fine|warning|error) \| (\w+) \|", PAGE, re.MULTILINE)
    default, strict = load_model("default").rulings, load_model("strict").rulings
    assert sorted(rows) == sorted((name, default[name], strict[name]) for name in strict)


def test_the_example_of_the_manual_opens(load):
    (example,) = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    assert load(example).rulings["exit-with-copy-in-flight"] == "error"
