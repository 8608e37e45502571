"""`pytest --fenceproof` verifies each Triton kernel that the tests compile; `assert_proved` verifies one.

pytest loads this module in every project that has Fenceproof installed, so it imports the verifier only on use.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fenceproof.api import Verification
    from fenceproof.report import Report

_ACCEPTED = {None: ("proved",), "bounded": ("proved", "bounded"), "unknown": ("proved", "bounded", "unknown")}
_PLUGIN = "fenceproof-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fenceproof").addoption
    add("--fenceproof", action="store_true", help="verify each Triton kernel that the tests compile")
    add("--fenceproof-accept", choices=["bounded", "unknown"], help="the weakest verdict that passes (default: proved)")
    add("--fenceproof-model", default="default", metavar="NAME", help="the memory model")
    add("--fenceproof-timeout", type=float, metavar="SECONDS", help="time for each kernel")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("fenceproof"):
        config.pluginmanager.register(_CompiledKernels(config), _PLUGIN)


@pytest.fixture
def assert_proved(pytestconfig: pytest.Config) -> Callable[..., Verification]:
    """Takes the arguments of `fenceproof.verify`, and fails the test with the report unless every kernel is proved."""

    def check(target: Any, spec: Any = None, **options: Any) -> Verification:
        __tracebackhide__ = True
        from fenceproof.api import verify

        verification = verify(target, spec, **(_options(pytestconfig) | options))
        if (session := pytestconfig.pluginmanager.get_plugin(_PLUGIN)) and hasattr(target, "asm"):
            session.asserted.add(target.asm["ptx"])
        if not verification:
            pytest.fail(str(verification), pytrace=False)
        return verification

    return check


def _options(config: pytest.Config) -> dict[str, Any]:
    timeout = config.getoption("fenceproof_timeout")
    return {"model": config.getoption("fenceproof_model")} | ({"timeout": timeout} if timeout else {})


class _CompiledKernels:
    """Records kernels as Triton compiles them or finds them in its cache, and verifies them all at the end."""

    def __init__(self, config: pytest.Config) -> None:
        from fenceproof.errors import InputError
        from fenceproof.model import load_model

        try:
            load_model(config.getoption("fenceproof_model"))
            from triton.knobs import compilation
        except InputError as error:
            raise pytest.UsageError(f"--fenceproof-model {error}") from None
        except ImportError:
            raise pytest.UsageError("--fenceproof needs Triton 3.4 or later") from None
        self.asserted: set[str] = set()  # PTX that `assert_proved` has verified, maybe under a spec
        self._config = config
        self._kernels: dict[str, tuple[str, str]] = {}  # file and metadata as JSON, by PTX
        self._report: Report | None = None
        self._other_listener, compilation.listener = compilation.listener, self._record
        config.add_cleanup(lambda: setattr(compilation, "listener", self._other_listener))

    def _record(self, *, metadata: Mapping[str, Any], metadata_group: Mapping[str, str], **others: Any) -> None:
        for name, file in metadata_group.items():
            if name.endswith(".ptx"):  # read now: a test may compile into a cache that it then removes
                text = Path(file).read_text(encoding="utf-8", errors="replace")
                self._kernels.setdefault(text, (str(file), json.dumps(dict(metadata), default=str)))
        if self._other_listener:
            self._other_listener(metadata=metadata, metadata_group=metadata_group, **others)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """With pytest-xdist, each worker hands its kernels to the controller."""
        kernels, asserted = getattr(node, "workeroutput", {}).get(_PLUGIN, ({}, []))
        self._kernels |= kernels
        self.asserted.update(asserted)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_PLUGIN] = self._kernels, list(self.asserted)
        elif session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._report = self._verify()
            if self._failed(self._report):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _verify(self) -> Report:
        from fenceproof.inputs import Source
        from fenceproof.report import Entry, Report
        from fenceproof.run import Batch, Options, Request

        requests = [
            Request(Source(file, text, metadata=json.loads(metadata)), Options(**_options(self._config)))
            for text, (file, metadata) in self._kernels.items()
            if text not in self.asserted
        ]
        outcomes = Batch(requests).run()
        entries = [Entry(result, outcome.request.source.text) for outcome in outcomes for result in outcome.results]
        return Report(entries, [failure for outcome in outcomes for failure in outcome.failures])

    def _failed(self, report: Report) -> bool:
        accepted = _ACCEPTED[self._config.getoption("fenceproof_accept")]
        return bool(report.failures) or any(entry.result.verdict not in accepted for entry in report.entries)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from fenceproof.report import render_report

        if self._report is None:
            return
        terminalreporter.section("fenceproof")
        if self._report.entries or self._report.failures:
            terminalreporter.write(render_report(self._report, "text"))
        elif self.asserted:
            terminalreporter.line("`assert_proved` has verified every kernel that the tests compiled")
        else:
            terminalreporter.line("nothing was verified: the tests compiled no Triton kernel to PTX", yellow=True)
        if self._failed(self._report):
            terminalreporter.line("FAILED fenceproof: not every kernel is proved", red=True, bold=True)
