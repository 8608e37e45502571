"""Puts the formula for some clusters together."""

from __future__ import annotations

from collections.abc import Sequence

from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program.unroll import Program
from fenceproof.oracles.exact.protocol.copies import encode_copies
from fenceproof.oracles.exact.protocol.flags import Flags
from fenceproof.oracles.exact.protocol.footprints import Footprints
from fenceproof.oracles.exact.protocol.inits import Inits
from fenceproof.oracles.exact.protocol.lifetimes import suspect_lifetimes
from fenceproof.oracles.exact.protocol.mbarriers import Mbarriers
from fenceproof.oracles.exact.protocol.meetings import encode_meetings
from fenceproof.oracles.exact.protocol.proxies import Proxies
from fenceproof.oracles.exact.protocol.races import Races
from fenceproof.oracles.exact.protocol.suspects import Rank, encode
from fenceproof.oracles.exact.protocol.timelines import Encoding


class Query:
    """Its models are the executions. A flag of `faults` can be true only in one that has that fault."""

    def __init__(
        self, program: Program, footprints: Footprints, threads: Sequence[ops.Thread], deadline: float | None
    ) -> None:
        self.encoding = encoding = Encoding(program, footprints, threads, deadline)
        for constraint in program.inputs.constraints:
            encoding.formula.require(encoding.term(constraint))
        flights, proxies = encode_copies(encoding), Proxies(encoding)
        inits = Inits(encoding, proxies)
        encode_meetings(encoding, inits.fenced)
        self.mbarriers = Mbarriers(encoding, flights, inits)
        self.flags = Flags(encoding)
        self.flags.suspect_stalls(self.mbarriers.could_pass)
        self.races = Races(encoding, self.flags.memory, flights, proxies)
        self.races.suspect_races()
        self.races.suspect_unwritten()
        suspect_lifetimes(encoding, self.races)
        self._suspect_plain_faults()
        self.flags.memory.constrain()
        encoding.graph.forbid_cycles()
        self.faults = encode(encoding.graph, encoding.open_suspects())

    def _suspect_plain_faults(self) -> None:
        seen = set()
        for thread in self.encoding.threads:
            for fault in thread.operations:
                if isinstance(fault, ops.Fault):
                    rank, kind, message = Rank.ADDRESS, fault.kind, fault.message
                elif isinstance(fault, ops.Unfollowed):
                    rank, kind, message = Rank.UNFOLLOWED, "", fault.what
                else:
                    continue
                actor, happens = self.encoding.place(fault, thread, None, "runs this")
                if (key := (fault.instruction, kind, happens)) not in seen:
                    seen.add(key)
                    self.encoding.suspect(rank, kind, message, happens, actor)
