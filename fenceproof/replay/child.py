"""The process that owns the GPU context. It reads a job and then batches on stdin, and answers each on stdout."""

from __future__ import annotations

import os
import pickle
import sys
from typing import BinaryIO

from fenceproof.replay.errors import CannotRun, MachineFailed
from fenceproof.replay.protocol import Answer


def serve(requests: BinaryIO, answers: BinaryIO) -> None:
    def send(answer: Answer) -> None:
        pickle.dump(answer, answers)
        answers.flush()

    job = pickle.load(requests)
    try:
        from fenceproof.replay.driver import DriverError
        from fenceproof.replay.gpu import Gpu
    except ImportError:
        return send(Answer(refusal="the `replay` extra is not installed: pip install cuda-bindings"))
    try:
        gpu = Gpu(job)
    except CannotRun as error:
        return send(Answer(refusal=str(error)))
    except DriverError as error:
        return send(Answer(refusal=f"the driver failed ({error})", machine_failed=True))
    send(Answer(device=gpu.device.name, capability=gpu.device.capability))
    while batch := pickle.load(requests):
        try:
            send(gpu.run(batch))
        except MachineFailed as error:
            return send(Answer(refusal=str(error), machine_failed=True, context_lost=True))
        except CannotRun as error:
            send(Answer(refusal=str(error)))
    return None


if __name__ == "__main__":
    # A kernel's printf goes to stdout, so the answers take a descriptor of their own.
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)
        serve(sys.stdin.buffer, channel)
