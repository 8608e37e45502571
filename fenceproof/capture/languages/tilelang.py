"""TileLang. Its lowered modules have the launch and each tensor map, and nvcc makes the PTX of its CUDA source."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from fenceproof.capture.gpus import Gpu
from fenceproof.capture.hooks import set_variable
from fenceproof.capture.spool import Keep, digest
from fenceproof.capture.tensor_maps import encoded
from fenceproof.errors import InputError
from fenceproof.inputs import Source
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.types import SharedPart, TensorMap
from fenceproof.launch.writing import spec_text_of_several
from fenceproof.ptx.syntax import Dim3
from fenceproof.ptx.text import normalize

_ORIGIN = "TileLang's host code"
_BUFFER = re.compile(r"void\* (\w+) = \(\(void\*\)\(\(char\*\)buf_dyn_shmem \+ (\d+)\)\);")
_SOURCE_NAME = "get_kernel_source.cu"  # else a temporary file's, which differs each time


def is_package(module: Any) -> bool:
    return hasattr(module, "JITKernel")


def is_compiled(target: Any) -> bool:
    return hasattr(target, "prim_func") and hasattr(target, "get_kernel_source")


def source_of(kernel: Any) -> Source:
    import tilelang
    from tilelang.contrib import nvcc

    name, settings = str(kernel.prim_func.attrs["global_symbol"]), dict(kernel.pass_configs or {})
    if kernel.target.kind.name != "cuda" or kernel.execution_backend == "cutedsl":
        raise InputError(name, None, "this TileLang kernel has no CUDA source; it must be compiled for `cuda`")
    flags = nvcc.default_compile_options(settings.get("tl.device_compile_flags"))
    flags += nvcc.default_compile_options(kernel.compile_flags)
    flags += ["--use_fast_math"] if settings.get("tl.enable_fast_math") else []
    # A kernel from TileLang's cache has lost its modules, so it is lowered again.
    with tilelang.tvm.transform.PassContext(opt_level=3, config=settings), kernel.target:
        lowered = tilelang.lower(kernel.prim_func, target=kernel.target)
        try:
            code = nvcc.compile_cuda(f'#line 1 "/{_SOURCE_NAME}"\n{lowered.kernel_source}', "ptx", options=list(flags))
        except RuntimeError as error:
            raise InputError(name, None, f"nvcc failed:\n{str(error)[-2000:]}") from None
    maps = {
        variable.name: arguments
        for function in lowered.host_mod.functions.values()
        for variable, arguments in function.attrs.get("tma_descriptor_args", {}).items()
    }
    launches = {
        str(function.attrs.get("global_symbol", symbol.name_hint)): launch_of(function, maps)
        for symbol, function in lowered.device_mod.functions.items()
    }
    launches = {entry: with_parts(launch, lowered.kernel_source, entry) for entry, launch in launches.items()}
    text = normalize(bytes(code).decode()).replace(f'"/{_SOURCE_NAME}"', f'"{_SOURCE_NAME}"')
    metadata = {"origin": _ORIGIN, "spec": spec_text_of_several(launches)}
    return Source(f"{name}-{digest(text)}.ptx", text, metadata=metadata)


def launch_of(function: Any, maps: Mapping[str, Sequence[Any]]) -> HostLaunch:
    attributes, names = function.attrs, tuple(str(parameter.name) for parameter in function.params)
    extents = attributes.get("thread_extent", {})
    found = {(position, 0): _tensor_map(maps[name]) for position, name in enumerate(names) if name in maps}
    return HostLaunch(
        _ORIGIN,
        block=_shape([extents.get(f"threadIdx.{axis}", 1) for axis in "xyz"]),
        cluster=_shape(attributes.get("cluster_dims", ())),
        grid=_shape([extents.get(f"blockIdx.{axis}", 1) for axis in "xyz"]),
        dynamic_shared=_number(attributes.get("dyn_shared_memory_buf", 0)),
        tensor_maps={key: tensor_map for key, tensor_map in found.items() if tensor_map},
        names=names,
    )


def with_parts(launch: HostLaunch, source: str, kernel: str) -> HostLaunch:
    """A buffer is taken to reach up to the next. Of those that share their start, the first gives the name."""
    body = source.rpartition(f" {kernel}(")[2].partition("__global__")[0]
    names = {int(start): name for name, start in reversed(_BUFFER.findall(body))}
    spans = pairwise([*sorted(names), launch.dynamic_shared or 0])
    return replace(launch, shared_parts=tuple(SharedPart(names[a], a, b - a) for a, b in spans if a < b))


def _number(expression: Any) -> int | None:
    value = getattr(expression, "value", expression)
    return value if isinstance(value, int) else None


def _shape(expressions: Sequence[Any]) -> Dim3 | None:
    x, y, z = (*map(_number, expressions), 1, 1, 1)[:3]
    return (x, y, z) if x and y and z else None


def _tensor_map(arguments: Sequence[Any]) -> TensorMap | None:
    """They are a function's name and the map, and then those of `cuTensorMapEncodeTiled`, with each list spread."""
    if not str(getattr(arguments[0], "value", arguments[0])).endswith("_tiled"):
        return None
    data_type, rank, _, *rest = map(_number, arguments[2:])
    assert rank
    shape, box, steps = (rest[start * rank : (start + 1) * rank] for start in (0, 2, 3))
    return encoded(data_type, box, steps, rest[4 * rank], rest[4 * rank + 1], shape)


def hook(keep: Keep, gpu: Gpu | None, undo: ExitStack) -> None:
    from tilelang import JITKernel

    create = JITKernel.__init__

    def created(kernel: Any, *arguments: Any, **options: Any) -> None:
        create(kernel, *arguments, **options)
        keep(kernel)

    undo.enter_context(patch.object(JITKernel, "__init__", created))
    if gpu:
        set_variable("TILELANG_DEFAULT_TARGET", json.dumps({"kind": "cuda", "arch": gpu.arch}), undo)
