"""The parent's side of the child process. A trap ends only the child, and the next batch starts another."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fenceproof.replay.assembler import Assembler
from fenceproof.replay.errors import CannotRun, MachineFailed
from fenceproof.replay.protocol import Answer, Batch, Job, Tally

CHILD = (sys.executable, "-P", "-m", "fenceproof.replay.child")
ANSWER_SECONDS = 120.0  # beyond the time that the sentry allows


class Bench:
    def __init__(self, job: Job, assembler: Assembler, command: Sequence[str] = CHILD) -> None:
        self.job, self.command, self.device, self.capability = job, command, "", 0
        self._assembler = assembler
        self._process: subprocess.Popen[bytes] | None = None
        self._reference: Batch | None = None

    def prepare(self, batches: Iterable[Batch]) -> None:
        self._assembler.prepare((batch.ptx for batch in batches), self.capability)

    def run(self, batch: Batch) -> Tally:
        """After a failure that is not the kernel's, a new process gets one more try."""
        try:
            return self._run(batch)
        except MachineFailed:
            self.close()
            return self._run(batch)

    def _run(self, batch: Batch) -> Tally:
        if self._process is None:
            self._start()
            if self._reference is not None and not batch.is_reference and self._ask(self._reference).tally.failures:
                raise MachineFailed("the reference run failed when it was repeated")
        batch = replace(batch, image=self._assembler.image(batch.ptx, self.capability))
        answer = self._ask(batch)
        if batch.is_reference:
            self._reference = None if answer.tally.failures else batch
        return answer.tally

    def close(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        try:
            process.communicate(pickle.dumps(None), timeout=10)
        except (subprocess.TimeoutExpired, OSError):
            process.kill()
            process.wait()
        self._log.close()

    def _start(self) -> None:
        search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        # Lazy loading could wait for an idle GPU while the sentry runs.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "CUDA_MODULE_LOADING": "EAGER"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        answer = self._ask(self.job)
        self.device, self.capability = answer.device, answer.capability

    def _ask(self, request: Job | Batch) -> Answer:
        process = self._process
        assert process and process.stdin and process.stdout
        patience = self.job.patience * (request.leniency if isinstance(request, Batch) else 1)
        alarm = threading.Timer(ANSWER_SECONDS + 40 * patience, process.kill)
        alarm.start()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            answer: Answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # for its last words
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            refusal = f"the GPU process gave no answer. {last_words}".strip()
            answer = Answer(refusal=refusal, machine_failed=True, context_lost=True)
        finally:
            alarm.cancel()
        if answer.context_lost or (answer.refusal and isinstance(request, Job)):
            with contextlib.suppress(ValueError):
                self.close()
        if answer.refusal:
            raise (MachineFailed if answer.machine_failed else CannotRun)(answer.refusal)
        return answer
