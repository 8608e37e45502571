"""`pytest --fenceproof` verifies each kernel that the tests compile; `assert_proved` verifies one.

pytest loads this module in every project that has Fenceproof installed, so it imports the verifier only on use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fenceproof.api import Verification
    from fenceproof.report import Report

_ACCEPTED = {None: ("proved",), "bounded": ("proved", "bounded"), "unknown": ("proved", "bounded", "unknown")}
_PLUGIN = "fenceproof-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fenceproof").addoption
    add("--fenceproof", action="store_true", help="verify each kernel that the tests compile")
    add("--fenceproof-arch", metavar="sm_90", help="as --fenceproof, but compile for this GPU with none present")
    add("--fenceproof-accept", choices=["bounded", "unknown"], help="the weakest verdict that passes (default: proved)")
    add("--fenceproof-model", default="default", metavar="NAME", help="the memory model")
    add("--fenceproof-timeout", type=float, metavar="SECONDS", help="time for each kernel")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A `conftest.py` may compile kernels as it is imported."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)
    if config.pluginmanager.has_plugin(_PLUGIN):
        from fenceproof.errors import InputError
        from fenceproof.model import load_model

        try:
            load_model(config.getoption("fenceproof_model"))
        except InputError as error:
            raise pytest.UsageError(f"--fenceproof-model {error}") from None


def _start(config: pytest.Config, options: Any) -> None:
    if (options.fenceproof or options.fenceproof_arch) and not config.pluginmanager.has_plugin(_PLUGIN):
        config.pluginmanager.register(_CompiledKernels(config, options.fenceproof_arch), _PLUGIN)


@pytest.fixture
def assert_proved(pytestconfig: pytest.Config) -> Callable[..., Verification]:
    """Takes the arguments of `fenceproof.verify`, and fails the test with the report unless every kernel is proved."""

    def check(target: Any, spec: Any = None, **options: Any) -> Verification:
        __tracebackhide__ = True
        from fenceproof.api import verify

        verification = verify(target, spec, **(_options(pytestconfig) | options))
        if session := pytestconfig.pluginmanager.get_plugin(_PLUGIN):
            session.asserted.update(verification._ptx_texts.get(kernel.file) for kernel in verification.kernels)
        if not verification:
            pytest.fail(str(verification), pytrace=False)
        return verification

    return check


def _options(config: pytest.Config) -> dict[str, Any]:
    timeout = config.getoption("fenceproof_timeout")
    return {"model": config.getoption("fenceproof_model")} | ({"timeout": timeout} if timeout else {})


class _CompiledKernels:
    """Records kernels as they are compiled or found in a cache, and verifies them all at the end."""

    def __init__(self, config: pytest.Config, arch: str | None) -> None:
        from fenceproof.capture.recording import Recording

        try:
            self._recording = Recording(arch).__enter__()
        except ValueError as error:
            raise pytest.UsageError(f"--fenceproof-arch: {error}") from None
        config.add_cleanup(self._recording.__exit__)
        self.asserted: set[str] = set()  # PTX that `assert_proved` has verified, maybe under a spec
        self._config = config
        self._from_workers: list[dict[str, Any]] = []
        self._report: Report | None = None
        self._failures = 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """With pytest-xdist, each worker hands its kernels to the controller, which may be on another machine."""
        entries, asserted = getattr(node, "workeroutput", {}).get(_PLUGIN, ([], []))
        self._from_workers += entries
        self.asserted.update(asserted)

    @pytest.hookimpl(tryfirst=True)  # before `--junitxml` is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        from _pytest.junitxml import xml_key

        from fenceproof.capture.recording import entries_of

        entries = [*entries_of(self._recording), *self._from_workers]
        ran = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_PLUGIN] = entries, list(self.asserted)
        elif ran and not any(map(self._config.getoption, ("collectonly", "setuponly", "setupplan"))):
            self._report, variants = self._verify(entries)
            for case in self._test_cases(self._report, variants):
                self._failures += case.failed
                if junit := self._config.stash.get(xml_key, None):
                    junit.pytest_runtest_logreport(case)
            if self._failures:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _verify(self, entries: Sequence[dict[str, Any]]) -> tuple[Report, dict[str, str]]:
        """Also what tells each file from the others of its kernel."""
        from fenceproof.capture import spool
        from fenceproof.errors import InputError
        from fenceproof.report import Entry, Report
        from fenceproof.run import Batch, Options, Request

        sources, failures = spool.unpack(entries)
        if not (sources or failures or self.asserted):
            failures = [InputError("--fenceproof", None, spool.NOTHING_COMPILED)]
        options = Options(**_options(self._config))
        outcomes = Batch([Request(source, options) for source in sources if source.text not in self.asserted]).run()
        results = [Entry(result, outcome.request.source.text) for outcome in outcomes for result in outcome.results]
        failures += [failure for outcome in outcomes for failure in outcome.failures]
        return Report(results, failures), {
            source.file: (source.metadata or {}).get("variant", "") for source in sources
        }

    def _test_cases(self, report: Report, variants: Mapping[str, str]) -> Iterator[pytest.TestReport]:
        from fenceproof.report import Report, render_report

        accepted = _ACCEPTED[self._config.getoption("fenceproof_accept")]
        cases: list[tuple[str, str | None, float]] = [("input", str(failure), 0.0) for failure in report.failures]
        for entry in report.entries:
            result, variant = entry.result, variants.get(entry.result.file)
            fault = None if result.verdict in accepted else render_report(Report([entry]), "text")
            cases.append((f"{entry.name}[{variant}]" if variant else entry.name, fault, result.seconds))
        seen = Counter[str]()
        for name, fault, seconds in cases:
            seen[name] += 1
            name = name.replace("::", ".") + (f" #{seen[name]}" if seen[name] > 1 else "")
            node, place = f"fenceproof::{name}", ("fenceproof", None, name)
            yield pytest.TestReport(node, place, {}, "failed" if fault else "passed", fault, "call", duration=seconds)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from fenceproof.report import render_report

        if self._report is None:
            return
        terminalreporter.section("fenceproof")
        if self._report.entries or self._report.failures:
            terminalreporter.write(render_report(self._report, "text"))
        else:
            terminalreporter.line("`assert_proved` has verified every kernel that the tests compiled")
        if self._failures:
            cause = "not every kernel is proved" if self._report.entries else "nothing was verified"
            terminalreporter.line(f"FAILED fenceproof: {cause}", red=True, bold=True)
