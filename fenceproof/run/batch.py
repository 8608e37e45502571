"""Schedules the work: one worker outlines each file, and then one verifies each of its kernels."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field

from fenceproof.errors import InputError
from fenceproof.graph_process import GraphProcess
from fenceproof.inputs.kernels import choose_kernels, without_ptx
from fenceproof.inputs.source import Source, usable_cores
from fenceproof.launch.demangle import short_name
from fenceproof.model import Model, load_model
from fenceproof.ptx.reader import Outline, outline
from fenceproof.results import KernelResult, Reason
from fenceproof.run.loading import load_all, load_first
from fenceproof.run.options import Options
from fenceproof.run.pool import Ending, Pool, Send, Task, run_alone
from fenceproof.run.reuse import Earlier, Note
from fenceproof.run.worker import Answer, Job

_Result = TypeVar("_Result")
_FEW_KERNELS = 2
Progress = Callable[[int, int, Sequence[str]], None]  # kernels done, kernels known so far, and those in hand


class Request(Struct, frozen=True):
    source: Source
    options: Options = field(default_factory=Options)


class Outcome(Struct):
    request: Request
    entries: list[str] = field(default_factory=list)  # every kernel of the source, chosen or not
    answers: dict[str, Answer] = field(default_factory=dict)  # by kernel, in the order of the file
    failures: list[InputError] = field(default_factory=list)
    is_read: bool = False

    @property
    def results(self) -> list[KernelResult]:
        return [answer.result for answer in self.answers.values()]

    @property
    def counterexamples(self) -> list[Path]:
        return [path for answer in self.answers.values() for path in answer.counterexamples]


class Batch:
    """`outcomes` has one item for each request. After Ctrl-C it holds what was decided, and `unknown` for the rest."""

    def __init__(self, requests: Sequence[Request], jobs: int | None = None, earlier: Earlier | None = None) -> None:
        self.outcomes = [Outcome(request) for request in requests]
        self._models = {name: load_model(name) for name in {request.options.model for request in requests}}
        self._engines = {request.options.engine for request in requests}
        self._pool, self._earlier = Pool(jobs or usable_cores()), earlier
        self._unread = set(range(len(requests)))
        self._done = self._known = 0
        self._crashed: list[tuple[Outcome, str]] = []  # with the kernel
        self._spare_graphs: GraphProcess | None = None

    @property
    def is_outlined(self) -> bool:
        return not self._unread

    @property
    def has_verdicts(self) -> bool:
        """Whether all that is left to do is to look for fixes."""
        return self.is_outlined and self._done == self._known

    def run(self, progress: Progress | None = None, graphs: GraphProcess | None = None) -> list[Outcome]:
        """`graphs` serves the first kernel."""
        self._spare_graphs = graphs
        needed = self._engines if graphs else (*self._engines, "networkx")
        if threading.active_count() > 1:
            load_all(self._engines)  # a worker would wait for ever for a module that another thread was importing
        elif len(self.outcomes) > 1:
            load_first("fenceproof.ptx.grammar")

        def on_tick() -> None:
            # While a worker parses. Many workers are spared what one alone would load only if it needs it.
            if max(self._known, len(self.outcomes)) > _FEW_KERNELS:
                load_all(self._engines)
            load_first(*needed)
            if progress:
                progress(self._done, self._known + len(self._unread), self._pool.running)

        self._pool.waiting.extend(map(self._outline_task, sorted(self._unread)))
        self._pool.run(on_tick)
        for outcome, name in self._crashed:
            _ask_ptxas(outcome, name)
        return self.outcomes

    def _outline_task(self, number: int) -> Task:
        outcome = self.outcomes[number]
        source, options = outcome.request.source, outcome.request.options
        received: list[Outline | InputError] = []

        def work(send: Send) -> None:
            try:
                send(outline(source.text, source.file))
            except InputError as error:
                send(error)

        def on_end(ending: Ending, _: float) -> None:
            self._unread.remove(number)
            if not received:
                name = Path(source.file).stem
                outcome.answers[name] = self._undecided(
                    outcome, name, _reason(ending, options, " while reading the PTX")
                )
            elif isinstance(received[0], InputError):
                outcome.failures.append(received[0])
            else:
                self._add_kernels(outcome, received[0])

        return Task(work, received.append, on_end, options.timeout, options.memory, source.file)

    def _add_kernels(self, outcome: Outcome, outlined: Outline) -> None:
        source, options = outcome.request.source, outcome.request.options
        outcome.entries, outcome.is_read = outlined.entry_names, True
        outcome.failures += without_ptx(source, options.kernels)
        try:
            names = choose_kernels(source, outcome.entries, options.kernels)
        except InputError as error:
            outcome.failures.append(error)
            return
        tasks = []
        for name in names:
            self._known += 1
            own = options
            if options.emit_smt and max(len(names), len(self.outcomes)) > 1:
                folder = re.sub(r"\W+", "-", f"{self._known} {short_name(name)[:80]}").strip("-")
                own = replace(options, emit_smt=options.emit_smt / folder)
            outcome.answers[name] = self._undecided(outcome, name, Reason("the run was interrupted"))
            tasks.append(
                self._kernel_task(outcome, Job(source, outlined, name, self._model(outcome), own, self._earlier))
            )
        self._pool.waiting.extendleft(reversed(tasks))  # before further files, so that few outlines are held

    def _kernel_task(self, outcome: Outcome, job: Job) -> Task:
        name, options = job.name, job.options
        placeholder, is_decided = outcome.answers[name], False
        graphs, self._spare_graphs = self._spare_graphs, None

        def count_as_done() -> None:
            nonlocal is_decided
            self._done, is_decided = self._done + (not is_decided), True

        def on_message(message: Answer | Note | InputError) -> None:
            self._receive(outcome, name, message)
            if isinstance(message, Answer) and message.result.verdict == "violated" and message.final:
                count_as_done()

        def on_end(ending: Ending, seconds: float) -> None:
            count_as_done()
            if not (answer := outcome.answers.get(name)):
                return
            reasons = (() if answer is placeholder else answer.result.reasons) + _reasons(ending, options, answer)
            outcome.answers[name] = replace(answer, result=replace(answer.result, seconds=seconds, reasons=reasons))
            if ending.how == "crash" and not answer.final:
                self._crashed.append((outcome, name))
            if ending.how == "done" and answer.advice_due:
                self._pool.waiting.append(self._advice_task(outcome, job, answer))

        def work(send: Send) -> None:
            if graphs:
                graphs.connect()
            job.verify(send, others_wait=bool(self._pool.waiting or self._unread))

        return Task(work, on_message, on_end, options.timeout, options.memory, short_name(name))

    def _advice_task(self, outcome: Outcome, job: Job, verdict: Answer) -> Task:
        """It goes behind every kernel that still waits for its verdict."""
        seconds = outcome.answers[job.name].result.seconds

        def on_end(ending: Ending, more_seconds: float) -> None:
            answer = outcome.answers[job.name]
            reasons = answer.result.reasons + _reasons(ending, job.options, answer)
            result = replace(answer.result, seconds=seconds + more_seconds, reasons=reasons)
            outcome.answers[job.name] = replace(answer, result=result)

        receive = partial(self._receive, outcome, job.name)
        left = max(job.options.timeout - seconds, 0)
        return Task(partial(job.advise, verdict, left), receive, on_end, left, job.options.memory, short_name(job.name))

    def _receive(self, outcome: Outcome, name: str, message: Answer | Note | InputError) -> None:
        if isinstance(message, Note) and self._earlier:
            self._earlier.keep(message)
        elif isinstance(message, Answer):
            # What is found on the way stands in for the verdict, but is no proof and takes back no violation.
            is_weaker = outcome.answers[name].result.verdict == "violated" != message.result.verdict
            if message.final or not (message.result.verdict == "proved" or is_weaker):
                outcome.answers[name] = message
        elif isinstance(message, InputError):
            if str(message) not in map(str, outcome.failures):
                outcome.failures.append(message)
            if not outcome.answers[name].final:
                del outcome.answers[name]

    def _model(self, outcome: Outcome) -> Model:
        return self._models[outcome.request.options.model]

    def _undecided(self, outcome: Outcome, name: str, reason: Reason) -> Answer:
        file, model = outcome.request.source.file, self._model(outcome).name
        return Answer(KernelResult(file, name, "unknown", model=model, reasons=(reason,)), final=False)


def within_limits(work: Callable[[], _Result], file: str, timeout: float, memory: int) -> _Result:
    """What `work` gives in a process of its own. Raises its `InputError`, or one for the limit that it met."""

    def attempt(send: Send) -> None:
        try:
            send(work())
        except InputError as error:
            send(error)

    received, ending = run_alone(attempt, timeout, memory)
    if not received:
        reason = _reason(ending, Options(timeout=timeout, memory=memory), " while reading the PTX")
        raise InputError(file, None, f"{reason.cause}; {reason.remedy}")
    result: _Result | InputError = received[0]
    if isinstance(result, InputError):
        raise result
    return result


def _ask_ptxas(outcome: Outcome, name: str) -> None:
    """The engines take valid PTX for granted, so a crash may be the fault of the input."""
    from fenceproof.inputs.ptxas import rejection

    if error := rejection(outcome.request.source, outcome.request.options.timeout):
        del outcome.answers[name]
        outcome.failures += [error] if str(error) not in map(str, outcome.failures) else []


def _reasons(ending: Ending, options: Options, answer: Answer) -> tuple[Reason, ...]:
    """None if only the search for a fix ran out of time: the finding has its own advice."""
    if ending.how == "done" or (ending.how == "timeout" and answer.advice_due):
        return ()
    return (_reason(ending, options, " after the verdict" if answer.final else ""),)


def _reason(ending: Ending, options: Options, when: str) -> Reason:
    if ending.how == "timeout":
        return Reason(f"the time limit of {options.timeout:g} s ran out{when}", remedy="raise `--timeout`")
    if ending.how == "memory":
        return Reason(f"the memory limit of {options.memory} MiB ran out{when}", remedy="raise `--memory`")
    remedy = "raise `--memory` if it is low; else please report this, with the output under FENCEPROOF_TRACEBACK=1"
    return Reason(f"internal error{when}: {ending.detail}", remedy=remedy)
