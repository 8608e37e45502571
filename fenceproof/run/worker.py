"""What a worker does for one kernel. It reports each step at once, so that being stopped loses nothing."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from fenceproof.errors import InputError, Undecided
from fenceproof.inputs.kernels import Target, target_of
from fenceproof.inputs.sources import Source
from fenceproof.model import Model
from fenceproof.ptx.reader import Outline
from fenceproof.results import KernelResult, Reason
from fenceproof.run.options import Options
from fenceproof.run.pool import Send

_ENGINE_MODULES = {"fast": "fenceproof.prove", "exact": "fenceproof.oracles.exact"}
_MOST_RESERVE = 2.0  # seconds between the engine's deadline and the kill


@dataclass(frozen=True, slots=True)
class Answer:
    result: KernelResult
    final: bool
    counterexamples: tuple[Path, ...] = ()


def load_engine(name: str) -> Callable[..., KernelResult]:
    engine: Callable[..., KernelResult] = import_module(_ENGINE_MODULES[name]).verify_kernel
    return engine


def verify_entry(source: Source, outline: Outline, name: str, model: Model, options: Options, send: Send) -> None:
    """Sends `Answer`s, of which the last holds, and an `InputError` if one stops it."""
    start = time.monotonic()
    deadline = start + options.timeout - min(_MOST_RESERVE, options.timeout / 8)
    gc.disable()  # the process ends with this kernel, and one sweep of what a long search leaves takes seconds
    model = replace(model, rulings={**model.rulings, **dict.fromkeys(options.forbidden, "error")})
    try:
        module = outline.module(only_entry=name)
        target = target_of(source, module, module.entries[0])
        target = _with_options(target, options)
        decoding = time.monotonic() - start
        result = load_engine(options.engine)(
            module,
            target.kernel,
            target.launch,
            model,
            deadline=deadline,
            emit_smt=options.emit_smt,
            on_partial=lambda partial: send(Answer(partial, final=False)),
            **({"without": options.without} if options.without else {}),
        )
        result = replace(result, stage_seconds={"parse": decoding, **result.stage_seconds})
        send(Answer(result, final=True))
        _follow_up(target, model, result, options, deadline, send)
    except Undecided as error:
        reason = Reason(error.cause, error.line, error.remedy)
        send(Answer(KernelResult(source.file, name, "unknown", model=model.name, reasons=(reason,)), final=True))
    except InputError as error:
        send(error)


def _with_options(target: Target, options: Options) -> Target:
    launch = target.launch
    notes = (f"there is no fault of the kind `{kind}`, which was not checked" for kind in sorted(options.unchecked))
    return replace(
        target, launch=replace(launch, unchecked=options.unchecked, assumptions=(*launch.assumptions, *notes))
    )


def _follow_up(
    target: Target, model: Model, result: KernelResult, options: Options, deadline: float, send: Send
) -> None:
    module, entry, launch, folder = target.module, target.entry, target.launch, options.save_counterexamples
    if result.verdict == "proved" and options.redundant:
        from fenceproof.repair import with_redundant

        gc.enable()
        send(Answer(with_redundant(module, entry, launch, model, result, deadline=deadline), final=True))
    if result.verdict != "violated":
        return

    def publish(result: KernelResult, control: str | None) -> tuple[Path, ...]:
        saved: tuple[Path, ...] = ()
        if folder:
            from fenceproof.replay import save_counterexamples

            saved = tuple(save_counterexamples(folder, module, entry, launch, result, control=control))
        send(Answer(result, final=True, counterexamples=saved))
        return saved

    early = publish(result, None)  # in case the search below is killed
    if options.advice:
        from fenceproof.repair import advice_deadline, repair_kernel, with_advice

        gc.enable()
        # A saved counterexample is worth a longer search: the repaired kernel is its replay's control.
        until = advice_deadline(result, deadline, thorough=folder is not None)
        repair = repair_kernel(module, entry, launch, model, result, deadline=until)
        for superseded in set(early) - set(publish(with_advice(result, repair), repair.control)):
            superseded.unlink(missing_ok=True)
