"""Builds the recorder against the CUPTI that is installed, and has the driver load it."""

from __future__ import annotations

import ctypes
import os
import shutil
import site
import subprocess
from pathlib import Path

from fenceproof.errors import InputError

_COMMAND = "fenceproof run"
_INSTALL = "install the extra `run` (for CUDA 13), or set CUDA_HOME to a toolkit that has it"
_NO_DRIVER = "there is no NVIDIA driver here; `--arch sm_90` verifies Triton, CuTe DSL and TileLang without one"


def environment(scratch: Path) -> dict[str, str]:
    """The variables under which each process that uses CUDA leaves a trace in a folder of `scratch`."""
    return {
        "CUDA_INJECTION64_PATH": str(build_recorder(scratch, _driver_major())),
        "FENCEPROOF_TRACE": str(scratch),
        # CuPy then hands the driver PTX, and cannot answer from machine code that it stored earlier.
        "CUPY_COMPILE_WITH_PTX": "1",
        "CUPY_CACHE_DIR": str(scratch / "cupy"),
    }


def _driver_major() -> int:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        raise InputError(_COMMAND, None, _NO_DRIVER) from None
    return version.value // 1000


def _installations() -> list[Path]:
    """NVIDIA's wheels come first: the program will load their CUPTI if it uses PyTorch."""
    wheels = [path for packages in site.getsitepackages() for path in sorted(Path(packages).glob("nvidia/*"))]
    homes = [Path(home) for home in (*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda") if home]
    return [*wheels, *(folder for home in homes for folder in (home / "extras/CUPTI", home))]


def build_recorder(folder: Path, driver_major: int) -> Path:
    homes = _installations()
    libraries = (
        library
        for major in range(driver_major, 11, -1)
        for home in homes
        if (home / "include/cupti_callbacks.h").is_file()
        for library in home.glob(f"lib*/libcupti.so.{major}")
    )
    if not (library := next(libraries, None)):
        raise InputError(_COMMAND, None, f"no CUPTI was found for this driver of CUDA {driver_major}; {_INSTALL}")
    if not (compiler := shutil.which(os.environ.get("CC", "cc"))):
        raise InputError(
            _COMMAND, None, "the recorder is built on first use, which needs a C compiler as `cc` or in CC"
        )
    source, output = Path(__file__).with_name("recorder.c"), folder / "recorder.so"
    includes = [f"-I{home}/include" for home in (library.parent.parent, *homes)]
    linking = [str(library), "-Xlinker", f"-rpath={library.parent}", "-ldl", "-pthread"]
    command = [compiler, "-O1", "-shared", "-fPIC", *includes, str(source), *linking, "-o", str(output)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        messages = "\n".join(done.stderr.splitlines()[:10])
        raise InputError(
            _COMMAND, None, f"the recorder needs the headers of CUDA 12.4 or later; {_INSTALL}:\n{messages}"
        )
    return output
