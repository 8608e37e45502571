"""Runs tasks in forked processes. Z3's own limits are soft, so time and memory are held from outside."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import resource
import selectors
import signal
import stat
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from msgspec import Struct, field

Send = Callable[[Any], None]
_TICK = 0.1  # seconds
_LENGTH_BYTES = 8
_PR_SET_PDEATHSIG = 1
if sys.platform == "linux":
    _prctl = ctypes.CDLL(None).prctl  # looked up here: after a fork, another thread may hold the loader's lock
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Ending(NamedTuple):
    how: Literal["done", "timeout", "memory", "crash"]
    detail: str = ""


class Task(NamedTuple):
    work: Callable[[Send], None]  # runs in the child
    on_message: Send  # runs in the parent, for each thing that `work` sends
    on_end: Callable[[Ending, float], None]  # with the seconds that it ran
    seconds: float
    megabytes: int
    label: str = ""


class _Child(Struct):
    task: Task
    pid: int
    started: float
    received: bytearray = field(default_factory=bytearray)
    ending: Ending | None = None


class Pool:
    def __init__(self, jobs: int) -> None:
        self.waiting: deque[Task] = deque()
        self._jobs = jobs
        self._children: dict[int, _Child] = {}  # by the pipe that we read

    @property
    def running(self) -> list[str]:
        return [child.task.label for child in self._children.values()]

    def run(self, on_tick: Callable[[], None]) -> None:
        """Until no task is left. Whatever interrupts it, no child outlives the call."""
        try:
            while self.waiting or self._children:
                while self.waiting and len(self._children) < self._jobs:
                    self._start(self.waiting.popleft())
                on_tick()
                self._poll()
        finally:
            for pipe in list(self._children):
                self._reap(pipe)

    def _start(self, task: Task) -> None:
        reader, writer = os.pipe()
        parent = os.getpid()
        # Until the child is on record, a signal would leave it behind.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a caller's threads
                pid = os.fork()
            if pid == 0:
                _serve(task, writer, parent)
            self._children[reader] = _Child(task, pid, time.monotonic())
        except OSError as error:
            os.close(reader)
            task.on_end(Ending("crash", f"cannot start a process: {error.strerror}"), 0.0)
        finally:
            os.close(writer)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _poll(self) -> None:
        with selectors.PollSelector() as selector:
            for pipe in self._children:
                selector.register(pipe, selectors.EVENT_READ)
            ready = {key.fd for key, _ in selector.select(_TICK if self._children else 0)}
        for pipe, child in list(self._children.items()):
            data = os.read(pipe, 1 << 20) if pipe in ready else None
            self._deliver(child, data or b"")
            seconds = time.monotonic() - child.started
            if child.ending or data == b"" or (data is None and seconds > child.task.seconds):
                death = self._reap(pipe)
                child.task.on_end(
                    child.ending or (Ending("timeout") if seconds > child.task.seconds else death), seconds
                )

    @staticmethod
    def _deliver(child: _Child, data: bytes) -> None:
        buffer = child.received
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES], "little")):
            message = pickle.loads(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
            if isinstance(message, Ending):
                child.ending = message
            else:
                child.task.on_message(message)

    def _reap(self, pipe: int) -> Ending:
        """How the child ended, for when it did not say so itself."""
        child = self._children.pop(pipe)
        os.close(pipe)
        try:
            os.kill(child.pid, signal.SIGKILL)
            _, status, usage = os.wait4(child.pid, 0)
        except (ProcessLookupError, ChildProcessError):  # a caller may have SIGCHLD ignored
            return Ending("crash", "its process ended")
        if not os.WIFSIGNALED(status):
            return Ending("crash", f"its process exited with {os.WEXITSTATUS(status)}")
        if os.WTERMSIG(status) == signal.SIGALRM:
            return Ending("timeout")
        # Native code dies when an allocation fails, so a child that had filled much of its allowance ran out.
        if sys.platform == "linux" and usage.ru_maxrss * 1024 - _own_bytes()[1] > (child.task.megabytes << 20) // 2:
            return Ending("memory")
        return Ending("crash", f"its process died: {signal.strsignal(os.WTERMSIG(status))}")


def run_alone(work: Callable[[Send], None], seconds: float, megabytes: int) -> tuple[list[Any], Ending]:
    """What one task sent, and how it ended."""
    messages: list[Any] = []
    endings: list[Ending] = []
    pool = Pool(1)
    pool.waiting.append(Task(work, messages.append, lambda ending, _: endings.append(ending), seconds, megabytes))
    pool.run(lambda: None)
    return messages, endings[0]


@contextmanager
def stop_within(seconds: float) -> Iterator[None]:
    """For a task, to give a part of its work a shorter time limit. At that limit the task ends."""
    start, (left, _) = time.monotonic(), signal.getitimer(signal.ITIMER_REAL)
    signal.setitimer(signal.ITIMER_REAL, max(min(left, seconds), 1e-3))
    yield
    signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - start), 1e-3))


def _serve(task: Task, pipe: int, parent: int) -> NoReturn:
    try:
        _let_go_of_pipes(but=pipe)
        _die_with(parent)
        stream = os.fdopen(pipe, "wb")

        def send(message: object) -> None:
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            stream.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
            stream.flush()

        os.dup2(2, 1)  # standard output belongs to the report
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # Also ends a child whose parent is busy or gone.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, min(max(task.seconds, 1e-3), 1e8))
        # The collector would otherwise walk, and so copy, all that the parent has loaded.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        gc.enable()
        send(_attempt(task, send))
    finally:
        os._exit(0)


def _let_go_of_pipes(but: int) -> None:
    """Another thread of the parent may be waiting for the end of one. Their numbers stay taken."""
    null = os.open(os.devnull, os.O_RDWR)
    with suppress(OSError):
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, but}:
            with suppress(OSError):
                if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                    os.dup2(null, descriptor)
    os.close(null)


def _die_with(parent: int) -> None:
    """Also where the parent is a user's program, which handles no signal."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)


def _attempt(task: Task, send: Send) -> Ending:
    try:
        _limit_memory(task.megabytes)
        task.work(send)
    except MemoryError:
        pass  # an answer needs memory, which is free only once the traceback is gone
    except Exception as error:
        import traceback

        if os.environ.get("FENCEPROOF_TRACEBACK"):
            traceback.print_exc()
        if "out of memory" not in str(error):  # as Z3 says it
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
            return Ending("crash", f"{type(error).__name__}: {str(error)[:200]} ({place})")
    else:
        return Ending("done")
    return Ending("memory")


def _own_bytes() -> tuple[int, int]:
    """Those mapped, and those that a child starts with in memory: a fork leaves the pages of files behind."""
    mapped, resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[:3])
    return mapped * resource.getpagesize(), (resident - of_files) * resource.getpagesize()


def _limit_memory(megabytes: int) -> None:
    """On top of what the parent had mapped, which is much if it has loaded a framework."""
    with suppress(OSError, ValueError, OverflowError):  # only Linux has both the file and the limit
        mapped, _ = _own_bytes()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (megabytes << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
