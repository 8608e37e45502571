"""A kernel with a fault that is easy to miss, and its sound twin: `import faults`."""

from typing import NamedTuple

from kernels import outcome, verify, when

RACE = "st.shared.u32 [%data+4096], %tid_;"
WRITE = "st.shared.u32 [%mine], %tid_;"
READ_OWN = "ld.shared.u32 %y, [%mine]; st.global.u32 [%own], %y;"
READ_OTHER = "xor.b32 %r1, %mine, 128; ld.shared.u32 %y, [%r1]; st.global.u32 [%own], %y;"
TRY = "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0;"
WIDE = {"threads": 64, "n": (0, 1 << 20)}
FEW = {"threads": 64}


class Fault(NamedTuple):
    body: str
    flawed: str  # what stands for HERE
    sound: str
    launch: dict
    shown: bool = True  # else the engine builds no counterexample for it, and must only say why it has no proof

    def check_fault(self):
        result = verify("fast", self.body.replace("HERE", self.flawed), **self.launch)
        causes = [reason.cause for reason in result.reasons]
        suspected = result.verdict != "proved" and causes and not any(" time" in cause for cause in causes)
        assert result.verdict == "violated" or (suspected and not self.shown), (result.verdict, causes)

    def check_twin(self):
        answer = outcome(verify("fast", self.body.replace("HERE", self.sound), **self.launch))
        assert answer == "proved", answer


def race_if(register, relation, value):
    return when(register, relation, value, RACE)
