"""One page that needs nothing else: no script, no font, no request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from fenceproof.frames import inlining, lead_frame, shared_depth
from fenceproof.report.diagram import Diagram, markers
from fenceproof.report.entries import Entry, Report
from fenceproof.report.lanes import Lanes
from fenceproof.report.markup import Child, tag
from fenceproof.report.skeleton import write_protocol
from fenceproof.report.sources import Place
from fenceproof.report.terminal import Page
from fenceproof.report.wording import advice, coverage_phrase, inputs_phrase, schedule_words, tally, totals
from fenceproof.results import Finding, Reason, Site

CONTEXT = 2  # lines on each side of a quoted one
MAX_QUOTED = 300


def render(report: Report) -> str:
    entries = sorted(report.entries, key=lambda entry: (entry.passed, entry.outcome != "violated"))
    title = f"{entries[0].name}: {tally(entries[0])}" if len(entries) == 1 else totals(entries)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("title", f"Fenceproof: {title}"),
        tag("style", files(__package__).joinpath("page.css").read_text(encoding="utf-8")),
    )
    body = tag(
        "body",
        markers(),
        _index(entries) if len(entries) != 1 else None,
        *(tag("p", _badge("error"), str(failure)) for failure in report.failures),
        *(tag("p", _badge("note"), *_prose(notice)) for notice in report.notices),
        *(_kernel(entry, f"k{number}") for number, entry in enumerate(entries, 1)),
    )
    # ASCII, so that the page reads the same through any pipe or locale.
    return f"<!DOCTYPE html>\n{tostring(tag('html', head, body, lang='en'), 'us-ascii', method='html').decode()}\n"


def _prose(text: str) -> list[Child]:
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        return [text]
    return [tag("code", piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def _badge(style: str, text: str = "") -> Element:
    return tag("span", text or style, class_=f"badge {style}")


def _index(entries: Sequence[Entry]) -> Element:
    rows = [
        tag(
            "tr",
            tag("td", _badge(entry.outcome, tally(entry))),
            tag("td", tag("a", entry.name, href=f"#k{number}")),
            tag("td", entry.result.file, class_="quiet"),
        )
        for number, entry in enumerate(entries, 1)
    ]
    return tag("nav", tag("h1", totals(entries)), tag("table", *rows))


def _kernel(entry: Entry, anchor: str) -> Element:
    result = entry.result
    facts = f"{result.file}, model `{result.model}`, {'cached' if entry.cached else f'{result.seconds:.1f} s'}"
    protocol = Page()
    write_protocol(protocol, entry)
    numbered = sorted(enumerate(entry.findings(), 1), key=lambda n: (n[1][1] is not None, n[1][0].severity != "error"))
    return tag(
        "section",
        tag(
            "header",
            tag("h1", entry.name, title=result.name),
            _badge(entry.outcome, tally(entry)),
            tag("span", *_prose(facts), class_="quiet"),
        ),
        *(_finding(entry, finding, excuse, f"{anchor}-f{number}") for number, (finding, excuse) in numbered),
        *(_reason(entry, reason) for reason in entry.reasons),
        tag("h3", "Assumptions") if result.assumptions else None,
        tag("ul", *(tag("li", *_prose(assumption)) for assumption in result.assumptions)),
        tag("details", tag("summary", f"Checked: {coverage_phrase(result.coverage)}"), tag("pre", protocol.text())),
        id=anchor,
    )


def _finding(entry: Entry, finding: Finding, excuse: str | None, anchor: str) -> Element:
    depth = shared_depth(finding)
    sites: dict[object, Site] = {}
    for site in finding.sites:
        sites.setdefault((site.source or site.ptx_line, site.label), site)
    return tag(
        "article",
        tag("h2", _badge(finding.severity if excuse is None else "accepted", finding.kind), *_prose(finding.message)),
        tag("p", tag("b", "Accepted: "), excuse) if excuse is not None else None,
        *(tag("div", *_advice(note), class_="note") for note in finding.notes),
        tag("div", f"it shows with {inputs_phrase(finding)}", class_="note") if finding.inputs else None,
        *(_diagram(entry, finding, anchor) if finding.schedule else ()),
        _help(finding.fix),
        *(_code(entry, site, depth, _prose(site.label), "site") for site in sites.values()),
        id=anchor,
    )


def _diagram(entry: Entry, finding: Finding, anchor: str) -> Iterator[Element]:
    lanes = Lanes(finding)
    yield tag(
        "div", Diagram(lanes, schedule_words(entry, finding), anchor).svg(), class_="scroll", id=f"{anchor}-lanes"
    )
    keys = [
        ("program", "program order", lanes.program_order()),
        ("sync", "synchronization", lanes.synchronization()),
        ("missing", "the missing edge", lanes.missing_edge()),
    ]
    shown = [tag("span", text, class_=f"key {kind}") for kind, text, drawn in keys if drawn]
    yield tag("p", *shown, "Time runs down. Select a step for its source and PTX.", class_="quiet")
    yield _steps(entry, finding, anchor)


def _steps(entry: Entry, finding: Finding, anchor: str) -> Element:
    """The code of every step. Only the one that the diagram links to is shown."""
    blocks = []
    for number, (step, words) in enumerate(zip(finding.schedule, schedule_words(entry, finding), strict=True), 1):
        caption = [f"Step {number}, {words.who}: ", *_prose(words.what), " ", tag("a", "back", href=f"#{anchor}-lanes")]
        blocks.append(_code(entry, step.site, shared_depth(finding), caption, "step", f"{anchor}-step{number}"))
    return tag("div", *blocks)


def _reason(entry: Entry, reason: Reason) -> Element:
    level = entry.outcome if entry.outcome in ("unknown", "bounded") else "note"
    site = entry.sources.site_at(reason.ptx_line) if reason.ptx_line else None
    code = _code(entry, site, 0, [], "site") if site else None
    return tag("article", tag("h2", _badge(level), *_prose(reason.cause)), code, _help(reason.remedy))


def _advice(text: str) -> list[Child]:
    sentence, code = advice(text)
    return [*_prose(sentence), tag("pre", "\n".join(code)) if code else None]


def _help(text: str) -> Element | None:
    return tag("div", tag("b", "Help: "), *_advice(text), class_="help") if text else None


def _code(entry: Entry, site: Site, depth: int, caption: list[Child], kind: str, anchor: str | None = None) -> Element:
    frame = lead_frame(site, depth)
    panes = []
    if source := entry.sources.in_source(frame):
        panes.append(_excerpt(source, f"{source.file}:{source.line}", inlining(site, frame)))
    origin = f"from {frame.file}:{frame.line}" if frame and not source else ""
    panes.append(_excerpt(entry.sources.in_ptx(site), entry.sources.ptx_name(site.ptx_line), origin))
    return tag("figure", tag("figcaption", *caption), tag("div", *panes, class_="panes"), class_=kind, id=anchor)


def _excerpt(place: Place, title: str, remark: str) -> Element:
    numbers = range(max(1, place.line - CONTEXT), min(len(place.lines), place.line + CONTEXT) + 1)
    rows = [
        tag(
            "span",
            tag("i", str(number)),
            place.lines[number - 1][:MAX_QUOTED] + ("…" if len(place.lines[number - 1]) > MAX_QUOTED else ""),
            class_="hit" if number == place.line else None,
        )
        for number in numbers
    ]
    return tag("div", tag("p", title, tag("span", f"  {remark}", class_="quiet")), tag("pre", *rows), class_="pane")
