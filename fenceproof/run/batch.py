"""Schedules the work: one worker outlines each file, and then one verifies each of its kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.inputs.kernels import choose_kernels
from fenceproof.inputs.sources import Source
from fenceproof.launch.demangle import short_name
from fenceproof.model import Model, load_model
from fenceproof.ptx.reader import Outline, outline
from fenceproof.results import KernelResult, Reason
from fenceproof.run.options import Options
from fenceproof.run.pool import Ending, Pool, Send, Task, usable_cores
from fenceproof.run.worker import Answer, load_engine, verify_entry

Progress = Callable[[int, int, Sequence[str]], None]  # kernels done, kernels known so far, and those in hand


@dataclass(frozen=True, slots=True)
class Request:
    source: Source
    options: Options = field(default_factory=Options)


@dataclass(slots=True)
class Outcome:
    request: Request
    entries: list[str] = field(default_factory=list)  # every kernel of the source, chosen or not
    answers: dict[str, Answer] = field(default_factory=dict)  # by kernel, in the order of the file
    failures: list[InputError] = field(default_factory=list)

    @property
    def results(self) -> list[KernelResult]:
        return [answer.result for answer in self.answers.values()]

    @property
    def counterexamples(self) -> list[Path]:
        return [path for answer in self.answers.values() for path in answer.counterexamples]


class Batch:
    """`outcomes` has one item for each request. After Ctrl-C it holds what was decided, and `unknown` for the rest."""

    def __init__(self, requests: Sequence[Request], jobs: int | None = None) -> None:
        self.outcomes = [Outcome(request) for request in requests]
        self._models = {name: load_model(name) for name in {request.options.model for request in requests}}
        self._unloaded_engines = {request.options.engine for request in requests}
        self._pool = Pool(jobs or usable_cores())
        self._done = self._known = 0

    def run(self, progress: Progress | None = None) -> list[Outcome]:
        if len(self.outcomes) > 1:
            import_module("fenceproof.ptx.grammar")  # once, and not in every worker

        def on_tick() -> None:
            # The first tick loads the engine while a worker parses. A worker reports an engine that fails to load.
            while self._unloaded_engines:
                with suppress(Exception):
                    load_engine(self._unloaded_engines.pop())
            if progress:
                progress(self._done, self._known + len(unread), self._pool.running)

        unread = set(range(len(self.outcomes)))
        self._pool.waiting.extend(self._outline_task(number, unread) for number in sorted(unread))
        self._pool.run(on_tick)
        return self.outcomes

    def _outline_task(self, number: int, unread: set[int]) -> Task:
        outcome = self.outcomes[number]
        source, options = outcome.request.source, outcome.request.options
        received: list[Outline | InputError] = []

        def work(send: Send) -> None:
            try:
                send(outline(source.text, source.file))
            except InputError as error:
                send(error)

        def on_end(ending: Ending, _: float) -> None:
            unread.remove(number)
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
        outcome.entries = outlined.entry_names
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
            tasks.append(self._kernel_task(outcome, outlined, name, own))
        self._pool.waiting.extendleft(reversed(tasks))  # before further files, so that few outlines are held

    def _kernel_task(self, outcome: Outcome, outlined: Outline, name: str, options: Options) -> Task:
        placeholder = outcome.answers[name]

        def on_message(message: Answer | InputError) -> None:
            if isinstance(message, Answer):
                if message.final or message.result.verdict != "proved":
                    outcome.answers[name] = message
                return
            if str(message) not in map(str, outcome.failures):
                outcome.failures.append(message)
            if not outcome.answers[name].final:
                del outcome.answers[name]

        def on_end(ending: Ending, seconds: float) -> None:
            self._done += 1
            if answer := outcome.answers.get(name):
                reasons = () if answer is placeholder else answer.result.reasons
                if ending.how != "done":
                    reasons += (_reason(ending, options, " after the verdict" if answer.final else ""),)
                result = replace(answer.result, seconds=seconds, reasons=reasons)
                outcome.answers[name] = replace(answer, result=result)

        work = partial(verify_entry, outcome.request.source, outlined, name, self._model(outcome), options)
        return Task(work, on_message, on_end, options.timeout, options.memory, short_name(name))

    def _model(self, outcome: Outcome) -> Model:
        return self._models[outcome.request.options.model]

    def _undecided(self, outcome: Outcome, name: str, reason: Reason) -> Answer:
        file, model = outcome.request.source.file, self._model(outcome).name
        return Answer(KernelResult(file, name, "unknown", model=model, reasons=(reason,)), final=False)


def _reason(ending: Ending, options: Options, when: str) -> Reason:
    if ending.how == "timeout":
        return Reason(f"the time limit of {options.timeout:g} s ran out{when}", remedy="raise `--timeout`")
    if ending.how == "memory":
        return Reason(f"the memory limit of {options.memory} MiB ran out{when}", remedy="raise `--memory`")
    remedy = "raise `--memory` if it is low; else please report this, with the output under FENCEPROOF_TRACEBACK=1"
    return Reason(f"internal error{when}: {ending.detail}", remedy=remedy)
