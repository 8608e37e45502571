"""A package imports only those before it, and the oracles share no semantics with the fast engine."""

import ast
from pathlib import Path

import pytest

import fenceproof

PACKAGE = Path(fenceproof.__file__).parent
ORDER = (
    "errors", "graphs", "graph_process", "reductions", "smt", "terms", "ptx", "launch", "model", "results", "frames",
    "languages", "isa", "analyze", "machine", "oracles",
    "prove", "repair", "replay", "report", "inputs", "run", "project", "capture", "api", "pytest_plugin",
)  # fmt: skip
COMMAND_LINE = {"commands", "cli", "__main__"}  # they load each other on demand


def imports(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    found = {f"{node.module}.{name.name}" for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}
    return {name.split(".")[1] for name in found if name.startswith("fenceproof.")} - {"__version__"}


def test_every_package_has_a_place():
    names = {path.stem for path in (*PACKAGE.glob("*.py"), *(init.parent for init in PACKAGE.glob("*/__init__.py")))}
    assert names - {"__init__"} == {*ORDER, *COMMAND_LINE}


@pytest.mark.parametrize("layer", ORDER)
def test_imports_go_one_way(layer):
    assert imports(layer) <= set(ORDER[: ORDER.index(layer) + 1])


def test_the_oracles_share_no_semantics():
    assert imports("oracles").isdisjoint({"terms", "isa", "analyze", "machine"})
