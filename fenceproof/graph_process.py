"""Answers one worker's questions on graphs in a process of its own, so that networkx loads beside all else."""

from __future__ import annotations

import os
import pickle
import signal
import socket
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from fenceproof import graphs


class GraphProcess:
    """It ends with `close`, or once nobody is left to ask it."""

    def __init__(self) -> None:
        self._near, far = socket.socketpair()
        with far:  # only that process keeps its end, so a worker learns of its death
            self._pid = os.fork()
            if self._pid == 0:
                self._serve(far)

    def _serve(self, far: socket.socket) -> NoReturn:
        try:
            self._near.close()
            import_module("networkx")
            stream = far.makefile("rwb")
            while True:
                pickle.dump(graphs.solve(*pickle.load(stream)), stream)
                stream.flush()
        finally:
            os._exit(0)

    def connect(self) -> None:
        """In the worker."""
        stream = self._near.makefile("rwb")

        def ask(*question: object) -> Any:
            pickle.dump(question, stream)
            stream.flush()
            return pickle.load(stream)

        graphs.solve_with(ask)

    def close(self) -> None:
        pid, self._pid = self._pid, 0
        self._near.close()
        if pid:
            with suppress(ProcessLookupError, ChildProcessError):  # a caller may have SIGCHLD ignored
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
