import re
import runpy
from pathlib import Path

import pytest

from fenceproof.isa import catalogue

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "instructions.py"))


def test_the_page_is_up_to_date():
    assert SCRIPT["PAGE"].read_text() == SCRIPT["page"](), "run `python docs/instructions.py`"


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("[1-3]d|tile(::a|::b)?", "`.1d`, `.2d`, `.3d`, `.tile`, `.tile::a`, `.tile::b`"),
        ("(eq|ne)u?|at(::[xy])?", "`.eq`, `.equ`, `.ne`, `.neu`, `.at`, `.at::x`, `.at::y`"),
        (r"[bsu](8|16|32|64)|x\d+", "*integer types*, `.xN`"),
    ],
)
def test_a_pattern_becomes_a_list(pattern, words):
    assert SCRIPT["describe"](pattern) == words


def test_every_listed_modifier_is_one_that_the_table_takes():
    patterns = {pattern for _, _, group in catalogue() for pattern in group} - SCRIPT["ANYTHING"].keys()
    for pattern in patterns:
        for word in SCRIPT["spell"](pattern):
            assert re.fullmatch(pattern, word.strip("`.").replace("N", "1").replace("*", "x")), word
