"""A kernel with one fault of a known kind, and the twin that differs only there: `import twins`."""

from typing import NamedTuple

from kernels import outcome, verify


class Twins(NamedTuple):
    body: str
    flawed: str  # what stands for HERE
    sound: str
    kind: str  # "a or b" where both names are fair
    launch: dict

    def check(self):
        for text, expected in ((self.flawed, self.kind), (self.sound, "proved")):
            result = verify("fast", self.body.replace("HERE", text), **self.launch)
            assert outcome(result) in expected.split(" or "), (
                text,
                outcome(result),
                [f.message for f in result.findings],
            )
