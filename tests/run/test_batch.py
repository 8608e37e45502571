"""The limits and the isolation of workers, under an engine that misbehaves as each kernel's name says."""

import mmap
import os
import signal
import sys
import time

import pytest
from support import kernel_text

from fenceproof.inputs import Source
from fenceproof.results import KernelResult, Reason
from fenceproof.run import Batch, Options, Request, worker


def misbehave(module, kernel, launch, model, *, deadline, emit_smt, on_partial):
    def result(verdict, *reasons):
        return KernelResult(module.file, kernel.name, verdict, reasons=tuple(map(Reason, reasons)))

    match kernel.name.split("_"):
        case ["raises"]:
            raise KeyError("oops")
        case ["dies"]:
            os.kill(os.getpid(), signal.SIGKILL)
        case ["hoards"]:
            bytes(1 << 30)
        case ["chokes"]:
            fresh = mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE)  # the heap may have room that is resident already
            fresh[:: mmap.PAGESIZE] = b"x" * (len(fresh) // mmap.PAGESIZE)
            os.kill(os.getpid(), signal.SIGKILL)
        case ["obeys"]:
            time.sleep(max(0, deadline - time.monotonic()))
            return result("bounded", "to the deadline")
        case ["hangs", *partial]:
            for verdict in partial:
                on_partial(result(verdict, "so far"))
            time.sleep(600)
    return result("proved", str(emit_smt))


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    monkeypatch.setattr(worker, "load_engine", lambda _: misbehave)


def request(*names, **options):
    entries = "".join(f".entry {name}() .reqntid 32 {{ ret; }}\n" for name in names)
    return Request(Source("k.ptx", kernel_text("", before=entries)), Options(**options))


def summary(outcome):
    return {r.name: (r.verdict, "; ".join(reason.cause for reason in r.reasons)) for r in outcome.results}


def test_a_crash_loses_no_other_kernel():
    found = summary(Batch([request("raises", "dies")], jobs=2).run()[0])
    assert [verdict for verdict, _ in found.values()] == ["unknown", "unknown", "proved"]
    assert "KeyError: 'oops'" in found["raises"][1]
    assert "its process died" in found["dies"][1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
def test_memory_limit():
    tight, roomy = Batch([request("hoards", "chokes", memory=256), request("hoards", memory=2048)]).run()
    assert summary(tight)["hoards"] == summary(tight)["chokes"] == ("unknown", "the memory limit of 256 MiB ran out")
    assert summary(roomy)["hoards"][0] == "proved"


def test_time_limit_keeps_a_partial_result_but_never_a_partial_proof():
    found = summary(Batch([request("hangs", "hangs_bounded", "hangs_proved", "obeys", timeout=3)], jobs=5).run()[0])
    late = "the time limit of 3 s ran out"
    assert found["hangs"] == found["hangs_proved"] == ("unknown", late)
    assert found["hangs_bounded"] == ("bounded", f"so far; {late}")
    assert found["obeys"][0] == "bounded"


def test_interrupt_keeps_what_is_decided_and_leaves_no_process(monkeypatch):
    children, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: children.append(fork()) or children[-1])

    def interrupt(done, known, running):
        if done == 1:
            raise KeyboardInterrupt

    batch = Batch([request("hangs")], jobs=2)
    with pytest.raises(KeyboardInterrupt):
        batch.run(interrupt)
    assert summary(batch.outcomes[0])["hangs"] == ("unknown", "the run was interrupted")
    assert summary(batch.outcomes[0])["k"][0] == "proved"
    assert len(children) == 3
    for pid in children:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def test_jobs_bound_the_workers():
    widths = set()
    Batch([request("a", "b", "c")], jobs=2).run(lambda done, known, running: widths.add(len(running)))
    assert max(widths) == 2


def test_a_broken_file_or_kernel_loses_no_other():
    mixed = Source("mixed.ptx", kernel_text("", before=".entry broken() { bra nowhere; }"))
    bad, partly = Batch([Request(Source("bad.ptx", "what")), Request(mixed)]).run()
    assert (bad.results, [failure.file for failure in bad.failures]) == ([], ["bad.ptx"])
    assert (list(summary(partly)), [failure.line for failure in partly.failures]) == (["k"], [4])


def test_each_of_several_kernels_gets_its_own_folder_of_queries(tmp_path):
    alone = Batch([request(emit_smt=tmp_path)]).run()[0].results
    several = Batch([request("a", emit_smt=tmp_path)]).run()[0].results
    folders = [result.reasons[0].cause for result in alone + several]
    assert folders == [str(tmp_path), str(tmp_path / "1-a"), str(tmp_path / "2-k")]
