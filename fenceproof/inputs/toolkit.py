"""Runs the programs of the CUDA toolkit so that none of them, and none of their files, outlives its caller."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fenceproof.errors import InputError
from fenceproof.inputs.source import ToolTimeout
from fenceproof.ptx.text import decode

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MAX_MESSAGE_LINES = 40
# The leader of the tools' process group. Its input ends when we do, even by a signal that nothing handles.
_JANITOR = 'trap "" TERM; read _; kill -TERM 0; rm -rf -- "$0"'
_groups: ContextVar[set[int] | None] = ContextVar("groups", default=None)  # that run under `in_parallel`


def find_tool(name: str) -> str | None:
    """On PATH, in the toolkit's usual places, or in a wheel of NVIDIA's or Triton's."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    packages = Path(sysconfig.get_path("platlib"))
    folders = [*(Path(home, "bin") for home in homes if home), *sorted(packages.glob("nvidia/*/bin"))]
    folders.append(packages / "triton/backends/nvidia/bin")
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return found and os.path.abspath(found)


@dataclass(frozen=True, slots=True)
class Finished:
    status: int
    output: str

    @property
    def messages(self) -> str:
        return "\n".join(self.output.strip().splitlines()[:_MAX_MESSAGE_LINES])


@dataclass(frozen=True, slots=True)
class Scratch:
    folder: Path
    file: str  # the input that errors name
    timeout: float | None
    group: int

    def run(self, command: Sequence[str], cwd: Path | None = None, env: Mapping[str, str] = os.environ) -> Finished:
        tool = Path(command[0]).name
        try:
            done = subprocess.run(
                command,
                cwd=cwd,
                env={**env, "TMPDIR": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=self.timeout,
                process_group=self.group,
            )
        except subprocess.TimeoutExpired:
            raise ToolTimeout(self.file, None, f"the time limit of {self.timeout:g} s ran out in {tool}") from None
        except (OSError, ValueError) as error:
            raise InputError(self.file, None, f"cannot start {tool}: {getattr(error, 'strerror', error)}") from None
        return Finished(done.returncode, decode(done.stdout, self.file))


@contextmanager
def scratch(file: str, timeout: float | None) -> Iterator[Scratch]:
    """A temporary folder and a process group, for work on one input."""
    groups = _groups.get()
    with (
        tempfile.TemporaryDirectory(prefix="fenceproof-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as janitor,
    ):
        try:
            if groups is not None:
                groups.add(janitor.pid)
            yield Scratch(Path(folder), file, timeout, janitor.pid)
        finally:
            if groups is not None:
                groups.discard(janitor.pid)
            _kill(janitor.pid)


def in_parallel(work: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int) -> list[_Result]:
    """In threads, since the tools do the work. An interrupt stops the tools; no thread is left afterwards."""
    groups: set[int] = set()
    if len(items) < 2 or jobs < 2 or _groups.get() is not None:
        return [work(item) for item in items]
    context = copy_context()
    context.run(_groups.set, groups)
    with ThreadPoolExecutor(jobs) as threads:
        futures: list[Future[_Result]] = []
        try:
            futures += (threads.submit(context.copy().run, work, item) for item in items)
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            # An interrupt within `submit` can leave a tool whose future we never got.
            while groups or not all(future.done() for future in futures):
                for group in list(groups):
                    _kill(group)
                time.sleep(0.01)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
