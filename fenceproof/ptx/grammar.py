"""The grammar of a PTX module, on text whose comments are blanked.

pyparsing costs some 20 microseconds a token, so tokens are coarse: a declaration is one, and so is a run of
instructions, labels and `.loc`s. `declarations` and `operands` take them apart.
"""

from __future__ import annotations

import re

import pyparsing as pp

from fenceproof.ptx.text import Malformed, excerpt
from fenceproof.ptx.tree import NAME, STATEMENT, Block, Declaration, Definition, Directive, Run, Targets, TopLevel

_STRING = r'"(?>(?:[^"\\\n]|\\.)*)"'
_LINKAGE = r"(?>(?:\.(?:extern|visible|weak|common)\s*+)*)"
_SPACE = r"\.(?:shared|global|const|local|param|tex)\b"


def _token(pattern: str, name: str) -> pp.ParserElement:
    return pp.Regex(pattern, re.ASCII).set_name(name)


def _declaration(pattern: str, name: str) -> pp.ParserElement:
    return _token(pattern, name).set_parse_action(lambda _, at, found: [Declaration(at, found[0])])


def _directive(name: str, arguments: pp.ParserElement) -> pp.ParserElement:
    head = _token(name, "a directive").set_parse_action(lambda _, at, found: [(at, found[0])])
    return (head - arguments).set_parse_action(lambda found: [Directive(found[0][0], found[0][1], tuple(found[1:]))])


def _definition(found: pp.ParseResults) -> list[Definition]:
    (at, head), returns, name, params, directives, *body = found
    parts = tuple(returns), tuple(params), tuple(directives)
    return [Definition(at, head.endswith("entry"), name, *parts, body[0] if body else None)]


def _module() -> pp.ParserElement:
    semicolon = pp.Suppress(";").set_name("`;`")
    name = _token(NAME, "a name")
    number = _token(r"0[xX][0-9a-fA-F]{1,16}\b|\d{1,20}\b", "a number")
    string = _token(_STRING, "a string")
    pragma = pp.Suppress(_token(r"\.pragma\b", ".pragma") - pp.DelimitedList(string) - semicolon)
    variable = _declaration(rf"{_LINKAGE}{_SPACE}[^;]*+", "a variable") - semicolon

    statement = re.sub(r"\(\?P<\w+>", "(?:", STATEMENT.pattern)
    run = _token(f"(?>(?x:{statement}){{1,1000}})", "an instruction")  # a longer one would fill the matcher's stack
    run.set_parse_action(lambda _, at, found: [Run(at, at + len(found[0]))])
    jump_table = _token(r"\.branchtargets\b", ".branchtargets").suppress() - pp.DelimitedList(
        _token(rf"{NAME}(?:<\d{{1,4}}>)?", "a label")
    )
    call_table = _token(r"\.call(?:targets|prototype)\b[^;]*+", ".calltargets").suppress()
    targets = name + pp.Suppress(":") + (jump_table | call_table) - semicolon
    targets.set_parse_action(lambda _, at, found: [Targets(at, found[0], tuple(found[1:]))])

    block = pp.Forward()
    opening = pp.Literal("{").set_parse_action(lambda _, at, __: at)
    closing = pp.Suppress("}").set_name("an instruction that ends in `;`, a declaration or `}`")
    block <<= (
        opening - pp.ZeroOrMore(run | block | variable | targets | pragma | semicolon) - closing
    ).set_parse_action(lambda found: [Block(found[0], tuple(found[1:]))])

    parameter = _declaration(r"\.(?:param|reg)\b[^,;(){}]*+", "a parameter")
    parameters = pp.Group(
        pp.Opt(pp.Suppress("(") - pp.Opt(pp.DelimitedList(parameter)) - pp.Suppress(")").set_name("a parameter or `)`"))
    )
    head = _token(rf"{_LINKAGE}\.(?:entry|func)\b", "a function").set_parse_action(
        lambda _, at, found: [(at, found[0])]
    )
    attribute = _token(r"\.attribute\s*+\((?>(?:[^()]|\([^()]*+\))*)\)", ".attribute").suppress()
    tuning = _directive(
        r"\.(?:reqntid|maxntid|reqnctapercluster|minnctapersm|maxnctapersm|maxnreg|maxclusterrank|explicitcluster"
        r"|blocksareclusters|noreturn|abi_preserve\w*+|local_maxnreg)\b",
        pp.Opt(pp.DelimitedList(number)),
    )
    language = pp.Suppress(_token(r"\.language\b", ".language") - pp.DelimitedList(string | number))
    function = (
        head - pp.Opt(attribute) - parameters - name - parameters - pp.Group(pp.ZeroOrMore(tuning | pragma | language))
    )
    function = (function - (block | semicolon).set_name("`{` or `;`")).set_parse_action(_definition)

    file = _directive(r"\.file\b", number - string - pp.Opt(_token(r"(?:,\s*+\d++\s*+){1,2}", "a size")).suppress())
    section = _token(r"\.section\b[^{}]*+", ".section") - _token(r"\{[^}]*+\}", "section data that ends in `}`")
    dwarf = _token(r"@@DWARF[^\n]*+", "@@DWARF")
    alias = _directive(r"\.alias\b", name - pp.Suppress(",") - name - semicolon)
    version = _directive(r"\.version\b", _token(r"\d{1,4}\.\d{1,4}\b", "a version such as 8.0"))
    target = _directive(r"\.target\b", pp.DelimitedList(_token(r"\w++", "a target such as sm_90a")))
    address_size = _directive(r"\.address_size\b", number)
    item = file | variable | function | pp.Suppress(section | dwarf) | alias | pragma | target | address_size
    end = pp.StringEnd().set_name("a function, a variable or a directive")
    return (version - pp.ZeroOrMore(item) - end).parse_with_tabs()


_MODULE = _module()


def parse_statements(code: str) -> list[TopLevel]:
    try:
        return list(_MODULE.parse_string(code))
    except pp.ParseBaseException as error:
        rest = code[error.loc : error.loc + 200].lstrip().partition("\n")[0]
        found = excerpt(rest) if rest else "the end of the file"
        expected = error.msg.removeprefix("Expected ")
        if not code.lstrip().startswith(".version"):
            expected = "PTX, which starts with `.version`"
        raise Malformed(f"expected {expected}, found {found}", min(error.loc, len(code.rstrip()))) from None
