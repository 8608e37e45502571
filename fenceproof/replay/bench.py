"""The parent's side of the child process. A trap ends only the child, and the next batch starts another."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from fenceproof.replay.arena import CannotRun
from fenceproof.replay.protocol import Answer, Batch, Job, Tally

CHILD = (sys.executable, "-P", "-m", "fenceproof.replay.child")
ANSWER_SECONDS = 120.0  # beyond the time that the sentry allows


class Bench:
    def __init__(self, job: Job, command: Sequence[str] = CHILD) -> None:
        self.job, self.command, self.device = job, command, ""
        self._process: subprocess.Popen[bytes] | None = None
        self._reference: Batch | None = None

    def run(self, batch: Batch) -> Tally:
        if self._process is None:
            self._start()
            if self._reference is not None and not batch.is_reference:
                self._ask(self._reference)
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
        self.device = self._ask(self.job).device

    def _ask(self, request: Job | Batch) -> Answer:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            raise CannotRun("the reference run failed when it was repeated")
        alarm = threading.Timer(ANSWER_SECONDS + 40 * self.job.patience, process.kill)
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
            answer = Answer(refusal=f"the GPU process gave no answer. {last_words}".strip(), context_lost=True)
        finally:
            alarm.cancel()
        if answer.context_lost or (answer.refusal and isinstance(request, Job)):
            with contextlib.suppress(ValueError):
                self.close()
        if answer.refusal:
            raise CannotRun(answer.refusal)
        return answer
