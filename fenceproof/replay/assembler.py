"""Runs ptxas, ahead of need and in parallel: a large kernel takes longer to assemble than to run 200 times."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fenceproof.replay.protocol import Image

TOOL_SECONDS = 600
_MOST_THREADS = 8


class Assembler:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        self._images: dict[tuple[str, int], Future[Image]] = {}

    def prepare(self, texts: Iterable[str], capability: int) -> None:
        for text in texts:
            if (text, capability) not in self._images:
                self._images[text, capability] = self._threads.submit(assemble, text, capability)

    def image(self, text: str, capability: int) -> Image:
        pending = self._images.get((text, capability))
        if pending is None or pending.cancel():  # it need not wait for its turn
            pending = self._images[text, capability] = Future()
            pending.set_result(assemble(text, capability))
        return pending.result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def assemble(text: str, capability: int, *flags: str) -> Image:
    if shutil.which("ptxas") is None:
        return Image()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text, encoding="ascii", errors="replace")
        target = f"sm_{capability}{'a' if capability >= 90 else ''}"
        command = ["ptxas", f"-arch={target}", *flags, "kernel.ptx", "-o", "kernel.cubin"]
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=TOOL_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return Image(log=str(error))
        return Image(b"" if done.returncode else Path(folder, "kernel.cubin").read_bytes(), done.stdout + done.stderr)
