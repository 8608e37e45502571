"""What a worker does for one kernel. It reports each step at once, so that being stopped loses nothing."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fenceproof.errors import InputError, Undecided
from fenceproof.inputs.kernels import Target, checked_kernel
from fenceproof.inputs.launches import plans_of
from fenceproof.inputs.source import Source
from fenceproof.languages import in_its_language
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.ptx.reader import Outline
from fenceproof.ptx.syntax import Function, Module
from fenceproof.results import KernelResult, Reason
from fenceproof.run.loading import ENGINE_MODULES
from fenceproof.run.options import Options
from fenceproof.run.pool import Send, stop_within
from fenceproof.run.reuse import Earlier, Note, note_of
from fenceproof.run.verdicts import Decided, decide_plan, merged

if TYPE_CHECKING:
    from fenceproof.repair import Repair

_MOST_RESERVE = 2.0  # seconds between the engine's deadline and the kill
_ADVICE_GRACE = 0.5  # the same for the search for a fix


@dataclass(frozen=True, slots=True)
class Answer:
    result: KernelResult
    final: bool
    counterexamples: tuple[Path, ...] = ()
    advice_due: Launch | None = None  # the launch for which a fix is yet to be looked for
    is_reused: bool = False
    first_error: KernelResult | None = None  # the result as it was at that point


def load_engine(name: str) -> Callable[..., KernelResult]:
    engine: Callable[..., KernelResult] = import_module(ENGINE_MODULES[name]).verify_kernel
    return engine


class Job(NamedTuple):
    """Its methods send `Answer`s, of which the last holds, and an `InputError` if one stops them."""

    source: Source
    outline: Outline
    name: str
    given_model: Model
    options: Options
    earlier: Earlier | None = None

    @property
    def model(self) -> Model:
        model = self.given_model
        return replace(model, rulings={**model.rulings, **dict.fromkeys(self.options.forbidden, "error")})

    def verify(self, send: Send, *, others_wait: bool) -> None:
        """If `others_wait` for a verdict, the search for a fix is left to `advise`."""
        start, deadline = time.monotonic(), _deadline(self.options.timeout)
        gc.disable()  # the process ends with this kernel, and one sweep of what a long search leaves takes seconds
        with self._reporting(send):
            module = self.outline.module(only_entry=self.name)
            try:
                kernel = checked_kernel(module, module.entries[0])
            except Undecided as error:
                return send(Answer(self._unknown(error), final=True))
            decoding = time.monotonic() - start
            violated: list[KernelResult] = []

            def pass_on(message: Answer | Note) -> None:
                if not violated and isinstance(message, Answer) and message.result.verdict == "violated":
                    violated.append(message.result)
                send(message)

            decided, is_reused = self._decide(module, kernel, deadline, pass_on)
            result = replace(decided.result, stage_seconds={"parse": decoding, **decided.result.stage_seconds})
            due = decided.launch if result.verdict == "violated" and self.options.advice and not is_reused else None
            answer = Answer(
                result, final=True, advice_due=due, is_reused=is_reused, first_error=next(iter(violated), None)
            )
            send(answer)
            if decided.launch:
                target = Target(module, module.entries[0], kernel, decided.launch)
                answer = self._follow_up(target, answer, deadline, send)
                if due and not others_wait:
                    self._advise(target, answer, deadline, send)
            elif result.verdict == "proved" and self.options.redundant:
                reason = Reason("what is redundant is listed for one launch only", remedy="choose it with `--block`")
                send(replace(answer, result=replace(result, reasons=(*result.reasons, reason))))
        return None

    def advise(self, verdict: Answer, seconds: float, send: Send) -> None:
        deadline = _deadline(seconds)
        with self._reporting(send):
            module = self.outline.module(only_entry=self.name)
            if launch := verdict.advice_due:
                entry = module.entries[0]
                self._advise(Target(module, entry, checked_kernel(module, entry), launch), verdict, deadline, send)

    @contextmanager
    def _reporting(self, send: Send) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            send(error)
        except OSError as error:
            if not self.options.emit_smt:
                raise
            send(InputError(str(self.options.emit_smt), None, f"cannot write there: {error.strerror}"))

    def _decide(self, module: Module, kernel: Function, deadline: float, send: Send) -> tuple[Decided, bool]:
        """The verdict over all launches, and whether it was known already."""
        options, model, proofs = self.options, self.model, 0

        def decide(launch: Launch, share: float) -> Decided:
            nonlocal proofs
            target = Target(module, module.entries[0], kernel, _with_options(launch, options))
            if not (result := self.earlier and self.earlier.recall(target, model)):
                proofs += 1
                folder = options.emit_smt and (
                    options.emit_smt / f"launch-{proofs}" if proofs > 1 else options.emit_smt
                )
                try:
                    result = load_engine(options.engine)(
                        module,
                        kernel,
                        target.launch,
                        model,
                        deadline=deadline - (1 - share) * (deadline - time.monotonic()),
                        emit_smt=folder,
                        on_partial=lambda partial: send(Answer(in_its_language(partial, module, kernel), final=False)),
                        **({"without": options.without} if options.without else {}),
                    )
                except Undecided as error:
                    result = self._unknown(error)
                result = in_its_language(result, module, kernel)
            if self.earlier:
                send(note_of(target, model, result))
            return Decided(result, target.launch)

        plans, done = plans_of(self.source, kernel), list[Decided]()
        for at, plan in enumerate(plans):
            if isinstance(plan, Undecided):
                proofs += 1
                done.append(Decided(self._unknown(plan)))
            else:
                done.append(decide_plan(plan, decide, 1 / (len(plans) - at)))
            if at + 1 < len(plans):
                send(Answer(replace(merged(done).result, exhaustive=False), final=False))
        return merged(done), not proofs

    def _unknown(self, error: Undecided) -> KernelResult:
        reason = Reason(error.cause, error.line, error.remedy)
        return KernelResult(self.source.file, self.name, "unknown", model=self.model.name, reasons=(reason,))

    def _follow_up(self, target: Target, answer: Answer, deadline: float, send: Send) -> Answer:
        if answer.result.verdict == "proved" and self.options.redundant:
            from fenceproof.repair import with_redundant

            _collect_again()
            arguments = target.module, target.entry, target.launch, self.model, answer.result
            answer = replace(answer, result=with_redundant(*arguments, deadline=deadline))
            send(answer)
        elif answer.result.verdict == "violated" and self.options.save_counterexamples:
            answer = replace(answer, counterexamples=self._save(target, answer.result, None))
            send(answer)  # in case the search for a fix is killed
        return answer

    def _advise(self, target: Target, answer: Answer, deadline: float, send: Send) -> None:
        from fenceproof.repair import advice_deadline, proof_seconds, repair_kernel, with_advice, with_precondition

        _collect_again()
        # A saved counterexample is worth a longer search: the repaired kernel is its replay's control.
        thorough = self.options.save_counterexamples is not None
        until = advice_deadline(answer.result, deadline, thorough=thorough)
        is_like_a_trial = self.options.engine == "fast" and not thorough
        needed = proof_seconds(answer.first_error) if answer.first_error and is_like_a_trial else 0.0
        with stop_within(until - time.monotonic() + _ADVICE_GRACE):  # a proof does not always heed its deadline
            arguments = target.module, target.entry, target.launch, self.model, answer.result
            repair = repair_kernel(*arguments, deadline=until, proof_seconds=needed)
            result = with_advice(answer.result, repair)
            if not repair.is_complete:
                result = with_precondition(
                    target.module, target.kernel, target.launch, self.model, result, until, needed
                )
        saved = self._save(target, result, repair)
        send(Answer(result, final=True, counterexamples=saved))
        if self.earlier:
            send(note_of(target, self.model, result))
        for superseded in set(answer.counterexamples) - set(saved):
            superseded.unlink(missing_ok=True)

    def _save(self, target: Target, result: KernelResult, repair: Repair | None) -> tuple[Path, ...]:
        if not (folder := self.options.save_counterexamples):
            return ()
        from fenceproof.replay import save_counterexamples

        return tuple(save_counterexamples(folder, target.module, target.entry, target.launch, result, repair))


def _collect_again() -> None:
    """The first sweep would otherwise walk all that the proof has left."""
    gc.freeze()
    gc.enable()


def _deadline(seconds: float) -> float:
    return time.monotonic() + seconds - min(_MOST_RESERVE, seconds / 8)


def _with_options(launch: Launch, options: Options) -> Launch:
    notes = (f"there is no fault of the kind `{kind}`, which was not checked" for kind in sorted(options.unchecked))
    return replace(
        launch, unchecked=options.unchecked, all_buffers=options.all_buffers, assumptions=(*launch.assumptions, *notes)
    )
