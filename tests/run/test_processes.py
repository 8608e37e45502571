"""Whatever ends a run, nothing of it stays behind; and threads do not hinder each other."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import kernel_text

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
HANGING_ENGINE = """\
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
from fenceproof.run import worker
def hang(*_, **__):
    open("pid", "w").write(f"{os.getpid()}\\n")
    time.sleep(600)
worker.load_engine = lambda _: hang
"""
CALLERS = {
    "verify": "from fenceproof.cli import main; main(['verify', {!r}])",
    "check": "from fenceproof.cli import main; main(['check', '-j2'])",
    "api": "import fenceproof; fenceproof.verify({!r})",
}


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds()


def is_alive(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize(
    ("caller", "file", "number", "status"),
    [
        ("verify", "k.ptx", signal.SIGTERM, 143),
        ("verify", "k.cu", signal.SIGTERM, 143),
        ("check", "*.cu", signal.SIGINT, 130),
        ("api", "k.ptx", signal.SIGTERM, -signal.SIGTERM),
        ("api", "k.cu", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_signal_leaves_no_process_and_no_folder(tmp_path, caller, file, number, status):
    files = {"k.ptx": kernel_text(""), "k.cu": "", "l.cu": "", "fenceproof.toml": f'[[kernel]]\npath = "{file}"'}
    for name, text in (files | {"nvcc": "#!/bin/sh\nsleep 600 &\necho $! >> pid\nwait"}).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "nvcc").chmod(0o755)
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path / "tmp")}
    code = HANGING_ENGINE + CALLERS[caller].format(file)
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=env, stdout=subprocess.DEVNULL) as process:
        has_started = eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        process.send_signal(number)
        assert (bool(has_started), process.wait(60)) == (True, status)
    assert eventually(lambda: not any(map(is_alive, (tmp_path / "pid").read_text().split())))
    assert eventually(lambda: not os.listdir(tmp_path / "tmp"))


def test_threads_that_start_together_each_get_their_verdict():
    racy = kernel_text(".shared .b32 word; mov.u32 %r1, %tid.x; st.shared.u32 [word], %r1;")
    code = f"""\
from concurrent.futures import ThreadPoolExecutor
from fenceproof import verify
with ThreadPoolExecutor(4) as threads:
    print(*threads.map(lambda text: verify(text, timeout=60).verdict, {[kernel_text(""), racy] * 2!r}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["proved", "violated"] * 2
