"""The faulty kernel or its control, and the PTX that each steering makes of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from fenceproof.errors import InputError
from fenceproof.ptx.reader import outline
from fenceproof.ptx.syntax import Function, Instruction, Module
from fenceproof.repair.edits import Edit, apply_edits, before
from fenceproof.replay.arena import MAP_BYTES
from fenceproof.replay.counterexample import Counterexample
from fenceproof.replay.linking import Linking, link
from fenceproof.replay.observing import loaded_registers, observe
from fenceproof.replay.protocol import Batch
from fenceproof.replay.rewrite import counterparts, positions, rewrite
from fenceproof.replay.snippets import prime_parameter
from fenceproof.replay.steering import Position, Steering

REFERENCE = Steering("reference", poison=0x3C003C00)  # another poison, so that a read of it shows


@dataclass(frozen=True)
class Program:
    counterexample: Counterexample
    module: Module  # with no other entry
    places: dict[Position, Instruction]  # by the positions in the counterexample's PTX
    _texts: dict[tuple[Steering, bool, bool], str] = field(default_factory=dict)

    @property
    def entry(self) -> Function:
        return self.module.entries[0]

    @cached_property
    def linking(self) -> Linking:
        return link(self.module.text, self.entry.name)

    @property
    def sites(self) -> list[Instruction]:
        named = ((site.ptx_line, site.ptx_column) for site in self.counterexample.finding.sites)
        return [self.places[position] for position in named if position in self.places]

    @property
    def racing_loads(self) -> list[Instruction]:
        return [site for site in dict.fromkeys(self.sites[:2]) if loaded_registers(self.module, self.entry, site)]

    @property
    def plain_text(self) -> str:
        """With no steering, watchdog or poison, and every instruction on its line."""
        return apply_edits(self.module.text, self.linking.plain_edits)

    def batch(self, steering: Steering, runs: int, marks: bool = False, observes: bool = False) -> Batch:
        key = steering.layout, marks, observes
        if key not in self._texts:
            threads = prod(self.counterexample.launch.block)
            edits = rewrite(self.module, self.entry, threads, steering.layout, self.places, marks)
            edits += observe(self.module, self.entry, self.racing_loads) if observes else []
            edits += self._map_primers() if steering.primes_maps else []
            self._texts[key] = apply_edits(self.module.text, [*edits, *self.linking.edits])
        return Batch(self._texts[key], steering, runs, is_reference=steering is REFERENCE)

    def _map_primers(self) -> list[Edit]:
        example, params = self.counterexample, self.entry.params
        keys = sorted({*example.launch.tensor_maps, *example.witness.tensor_maps})
        by_value = ((params[i], at) for i, at in keys if i < len(params) and (params[i].size or 0) >= at + MAP_BYTES)
        return [before(self.entry.instructions[0], prime_parameter(param.name, at)) for param, at in by_value]


def read_kernel(text: str, file: str, kernel: str) -> Module:
    module = outline(text, file).module(only_entry=kernel)
    if not module.entries:
        raise InputError(file, None, f"it has no kernel named `{kernel}`")
    return module


def programs(counterexample: Counterexample) -> tuple[Program, Program | None]:
    module = read_kernel(counterexample.ptx, counterexample.file, counterexample.kernel)

    def variant(text: str, file: str) -> Program:
        changed = read_kernel(text, file, counterexample.kernel)
        ours, theirs = ([param.size for param in each.entries[0].params] for each in (module, changed))
        if ours != theirs:
            raise InputError(file, None, f"its `{counterexample.kernel}` takes other parameters")
        return Program(counterexample, changed, counterparts(module, changed))

    isolated, control = counterexample.isolated, counterexample.control
    return (
        Program(counterexample, module, positions(module)) if isolated is None else variant(isolated, "`isolated`"),
        None if control is None else variant(control, "the control"),
    )
