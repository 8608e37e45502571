"""The wait for an earlier launch. Its end is an event like any other, which synchronization hands on."""

from __future__ import annotations

from fenceproof.analyze.early_accesses import EARLY_ACCESS
from fenceproof.isa.effects import LaunchCheck, LaunchWait
from fenceproof.machine.handlers import handles
from fenceproof.machine.state.events import Violation
from fenceproof.machine.state.knowledge import knowers
from fenceproof.machine.turn import Turn


@handles(LaunchWait)
def wait(turn: Turn, effect: LaunchWait) -> None:
    turn.cover("waits for the earlier launch")
    turn.record("waits for the earlier launch")
    turn.state.cause.flow(turn.run.holder("earlier launch"), turn.threads)


@handles(LaunchCheck)
def check(turn: Turn, effect: LaunchCheck) -> None:
    run = turn.run
    if (fact := turn.state.cause.unknown_to(run.earlier_launch, turn.threads)) is None:
        return
    verb, done = ("writes", "written") if effect.writes else ("reads", "read")
    lanes = (turn.threads & ~knowers(fact)) >> turn.group.cta * run.width
    message = f"{effect.buffer} can be {done} before the earlier launch has ended"
    fix = "run `griddepcontrol.wait` first, in these threads or before a barrier that they pass"
    notes = ["no `griddepcontrol.wait` is ordered before this access"]
    if not effect.is_written:
        notes.append('`written_by` in the spec says whether that matters: "earlier-launch" or "nobody"')
    rule = "" if effect.is_written else EARLY_ACCESS
    if rule and any(known.message == message for known in run.notes.warnings.values()):
        return
    event = turn.event(f"{verb} {effect.buffer}", lanes)
    turn.report(Violation("launch-race", message, (event,), tuple(notes), fix, rule))
