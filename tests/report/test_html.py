import os
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
import support

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.report import render
from fenceproof.report.kinds import lessons
from fenceproof.report.lanes import Lanes, Phase
from fenceproof.results import Finding, Site, Step

FLAGS = ("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
         "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage",
         "--window-size=1280,700")  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver", reason="selenium is not installed")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*FLAGS, *(["--no-sandbox"] if as_root else [])):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def show(browser, *results):
    Path("report.html").write_text(render(results, "html"))
    browser.get(Path("report.html").absolute().as_uri())
    return lambda selector: browser.find_elements("css selector", selector)


def test_lanes_phases_and_arrows(race):
    lanes = Lanes(race.findings[0])
    assert [lanes.title(at)[0] for at in range(3)] == ["warps 0-3", "thread 128", "bulk copy"]
    assert lanes.program_order() == [(0, 0, 1), (1, 2, 3)]
    assert lanes.synchronization() == [(1, 2), (3, 4)]
    assert lanes.missing_edge() == (0, 4, "no proxy fence")
    assert lanes.barriers() == {"empty[0]": [Phase(0, (1, 2))]}


def test_a_common_barrier_does_not_merge_the_racing_threads():
    store = Site(2)
    steps = (Step(Site(1), 0, tuple(range(64))), Step(store, 0, (0,)), Step(store, 0, (1,)))
    lanes = Lanes(Finding("data-race", "error", "", (store, store), schedule=steps))
    assert lanes.of_step == [[0, 1], [0], [1]]
    assert lanes.missing_edge() == (1, 2, "not ordered")


def test_the_missing_edge_keeps_its_direction_in_a_reversed_schedule():
    read, write = Site(9), Site(5)
    finding = Finding("data-race", "error", "", (read, write), schedule=(Step(read, 0, (1,)), Step(write, 0, (0,))))
    assert Lanes(finding).missing_edge() == (1, 0, "not ordered")


def test_a_fault_that_is_no_race_has_no_missing_edge(race):
    assert Lanes(replace(race.findings[0], kind="tx-mismatch")).missing_edge() is None


def test_the_page_draws_the_schedule(browser, race):
    find = show(browser, race)
    assert [title.text for title in find(".lane .title")] == ["warps 0-3", "thread 128", "bulk copy", "empty[0]"]
    assert [len(find(kind)) for kind in (".card.faulty", ".arrow.sync", ".arrow.missing", ".phase")] == [2, 2, 1, 1]
    boxes = [card.rect for card in find(".card rect")]
    assert all(upper["y"] + upper["height"] < lower["y"] for upper, lower in combinations(boxes, 2))
    # A card is the union of its box and its text, so text that spills would widen it.
    assert all(card.rect["width"] < box["width"] + 3 for card, box in zip(find(".card"), boxes, strict=True))
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_a_step_leads_to_its_source_and_ptx(browser, race):
    find = show(browser, race)
    assert not any(step.is_displayed() for step in find("figure.step"))
    find(".card")[1].click()
    source, ptx = (line.text for line in find("figure.step .hit") if line.is_displayed())
    assert "arrive(&empty[stage]);" in source
    assert "mbarrier.arrive" in ptx


def test_hostile_text_stays_text(browser, hostile, proof, undecided):
    find = show(browser, hostile, proof, undecided)
    assert not find("script")
    assert '<script>alert("&")</script>' in find("h2")[0].text
    assert [badge.text for badge in find("nav .badge")] == ["violated, 1 error", "unknown", "proved"]
    assert [link.get_dom_attribute("href") for link in find("nav a")] == ["#k1", "#k2", "#k3"]


def test_a_real_finding_gets_its_lanes_and_its_missing_edge():
    result = verify_kernel(*support.load(lessons()["scope-race"].kernel("wrong")), load_model("default"))
    lanes = Lanes(result.findings[0])
    source, target, label = lanes.missing_edge()
    steps = result.findings[0].schedule
    assert (steps[source].threads, label) == ((0,), "order too weak")
    assert lanes.of_step[source] != lanes.of_step[target]
    assert list(lanes.barriers()) == ["full"]
    assert lanes.synchronization()
