"""Gets PTX out of CUDA source and binaries, with the programs of the CUDA toolkit."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.inputs.sources import ToolTimeout
from fenceproof.ptx.text import decode, read_bytes

DEFAULT_ARCH = "sm_90a"
_ARCH_FLAG = re.compile(r"-arch|--gpu-architecture|-gencode|--generate-code")
_ELF_MACHINE_CUDA = 190
_NO_PTX = "build with `nvcc -ptx -lineinfo`, or embed PTX with `-gencode arch=compute_90a,code=compute_90a`"


def find_tool(name: str) -> str | None:
    """On PATH, in the toolkit's usual places, or in a wheel of NVIDIA's or Triton's."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    packages = Path(sysconfig.get_path("platlib"))
    folders = [*(Path(home, "bin") for home in homes if home), *sorted(packages.glob("nvidia/*/bin"))]
    folders.append(packages / "triton/backends/nvidia/bin")
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))


def compile_cuda(path: Path, flags: Sequence[str], timeout: float | None) -> tuple[str, tuple[str, ...]]:
    """The PTX, and what was assumed in building it."""
    nvcc = find_tool("nvcc")
    if not nvcc:
        raise InputError(str(path), None, "CUDA source needs `nvcc`, which is not on PATH; or give the PTX")
    arch = [] if any(_ARCH_FLAG.match(flag) for flag in flags) else [f"-arch={DEFAULT_ARCH}"]
    debug = [] if {"-G", "--device-debug"} & set(flags) else ["-lineinfo"]
    with tempfile.TemporaryDirectory(prefix="fenceproof-") as folder:
        output = Path(folder, "kernel.ptx")
        # nvcc hands file names to a shell in double quotes, where these characters would be run as code.
        if re.search(r'[$`"\\]', path.absolute().as_posix()):
            raise InputError(str(path), None, 'nvcc cannot safely take a path with $, `, " or \\ in it; rename it')
        source = os.path.join(".", path) if str(path).startswith("-") else str(path)
        status, messages = _run([nvcc, "-ptx", *debug, *arch, *flags, source, "-o", str(output)], path, timeout)
        if status or not output.is_file():
            raise InputError(str(path), None, f"nvcc failed:\n{messages}")
        text = decode(read_bytes(output), str(path))
    return text, (f"the source is built for {DEFAULT_ARCH}; `--nvcc-flags` takes another `-arch`",) if arch else ()


def extract_ptx(path: Path, timeout: float | None) -> dict[str, str]:
    """The embedded modules that have a kernel, by the names that cuobjdump gives them."""
    with path.open("rb") as stream:
        head = stream.read(20)
    if head.startswith(b"\x7fELF") and int.from_bytes(head[18:20], "little") == _ELF_MACHINE_CUDA:
        raise InputError(
            str(path), None, "this is a cubin, which holds machine code and no PTX; build with `nvcc -ptx -lineinfo`"
        )
    cuobjdump = find_tool("cuobjdump")
    if not cuobjdump:
        cause = (
            "this is a binary, not PTX text; reading its PTX needs `cuobjdump` (`pip install nvidia-cuda-cuobjdump`)"
        )
        raise InputError(str(path), None, cause)
    with tempfile.TemporaryDirectory(prefix="fenceproof-") as folder:
        status, messages = _run([cuobjdump, "--extract-ptx", "all", str(path.absolute())], path, timeout, folder)
        members = {file.name: decode(read_bytes(file), str(path)) for file in sorted(Path(folder).iterdir())}
    if status and members:
        raise InputError(str(path), None, f"cuobjdump failed:\n{messages}")
    modules = {name: text for name, text in members.items() if ".entry" in text}
    if not modules:
        raise InputError(str(path), None, f"this binary holds no PTX of a kernel; {_NO_PTX}\n{messages}".rstrip())
    return modules


def _run(command: list[str], path: Path, timeout: float | None, folder: str | None = None) -> tuple[int, str]:
    tool = Path(command[0]).name
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(str(path), None, f"cannot start {tool}: {error.strerror}") from None
    with process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise ToolTimeout(str(path), None, f"the time limit of {timeout:g} s ran out in {tool}") from None
        finally:
            if process.returncode is None:  # nvcc's own children must go too
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, "\n".join(output.decode(errors="replace").strip().splitlines()[:40])
