"""An interrupt stops the tools that run side by side."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from fenceproof.inputs.toolkit import in_parallel, scratch


def test_an_interrupt_while_work_is_handed_out_stops_its_tool(monkeypatch):
    has_started, statuses, submit = Event(), [], ThreadPoolExecutor.submit

    def work(file):
        with scratch(file, 10) as place:
            has_started.set()
            statuses.append(place.run(["sleep", "5"]).status)

    def interrupted(*arguments):
        submit(*arguments)
        has_started.wait(10)
        raise KeyboardInterrupt

    monkeypatch.setattr(ThreadPoolExecutor, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        in_parallel(work, ["a.cu", "b.cu"], jobs=2)
    assert 0 not in statuses
