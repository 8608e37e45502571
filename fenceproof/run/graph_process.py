"""Answers one worker's questions on graphs in a process of its own, so that networkx loads beside the engine."""

from __future__ import annotations

import pickle
import socket
from typing import Any

from fenceproof import graphs
from fenceproof.run.loading import load_first
from fenceproof.run.pool import Pool, Send


class GraphProcess:
    def __init__(self, pool: Pool, megabytes: int) -> None:
        self._near, far = socket.socketpair()

        def serve(_: Send) -> None:
            self._near.close()
            load_first("networkx")
            with far.makefile("rwb") as stream:
                while stream.peek(1):
                    pickle.dump(graphs.solve(*pickle.load(stream)), stream)
                    stream.flush()

        with far:  # so the worker learns of it if the process dies
            pool.start_beside(serve, megabytes)

    def connect(self) -> None:
        """In the worker."""
        stream = self._near.makefile("rwb")

        def ask(*question: object) -> Any:
            pickle.dump(question, stream)
            stream.flush()
            return pickle.load(stream)

        graphs.solve_with(ask)

    def close(self) -> None:
        self._near.close()
