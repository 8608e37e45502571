"""CuTe DSL. A compiled function holds its PTX if it was asked to keep it, and always its host code."""

from __future__ import annotations

import re
import tempfile
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from fenceproof.capture.gpus import Gpu
from fenceproof.capture.hooks import destinations, set_variable
from fenceproof.capture.languages.cute_host import ORIGIN, launches_in
from fenceproof.capture.languages.cute_names import Operand, Traced, constants_of, parameter_names, shared_parts
from fenceproof.capture.spool import Keep, digest
from fenceproof.errors import InputError
from fenceproof.inputs import Source
from fenceproof.launch.writing import spec_text_of_several
from fenceproof.ptx.text import normalize

_TRACED = "_fenceproof_traced"  # on a compiled function: its kernels, as they were traced
_NO_PTX = (
    "this CuTe DSL function has not kept its PTX; compile it within `fenceproof.record()`, "
    'or with `options="--keep-ptx --generate-line-info"`'
)


def is_package(module: Any) -> bool:
    return hasattr(module, "cutlass_dsl")  # CUTLASS's older Python package has the same name


def is_compiled(target: Any) -> bool:
    return hasattr(type(target), "__ptx__")


def source_of(compiled: Any) -> Source:
    name = compiled.function_name.removeprefix("cutlass_").strip("_")[:40]
    if not compiled.__ptx__:
        raise InputError(name, None, _NO_PTX)
    text = normalize(compiled.__ptx__.rstrip("\0"))
    launches = launches_in(str(compiled.ir_module), re.findall(r"\.entry\s+([\w$]+)", text))
    kernels: dict[str, Traced] = getattr(compiled, _TRACED, {})
    for kernel in kernels.keys() & launches.keys():
        names = parameter_names(text, kernel, kernels[kernel].operands)
        launches[kernel] = replace(launches[kernel], names=names, shared_parts=kernels[kernel].shared)
    metadata = {
        "origin": ORIGIN,
        "spec": spec_text_of_several(launches),
        "function": " ".join(traced.function for traced in kernels.values()),
        "constants": {key: value for traced in kernels.values() for key, value in traced.constants.items()},
    }
    return Source(f"{name}-{digest(text)}.ptx", text, metadata=metadata)


def hook(keep: Keep, gpu: Gpu | None, undo: ExitStack) -> None:
    from cutlass.cutlass_dsl import CuTeDSL

    dsl = CuTeDSL._get_dsl()
    build = dsl.compile_and_cache

    pending = _watch_tracing(dsl, undo)

    def built(module: Any, *arguments: Any, **options: Any) -> Any:
        ir = str(module) if pending else ""
        traced = {name: replace(kernel, shared=shared_parts(ir, name)) for name, kernel in pending.items()}
        pending.clear()
        compiled = build(module, *arguments, **options)
        if compiled.kernel_info:  # else it is host code alone
            setattr(compiled, _TRACED, traced)
            keep(compiled)
        return compiled

    settings: dict[str, Any] = {"keep_ptx": True, "lineinfo": True}
    if not dsl.envar.keep_ptx:
        settings["dump_dir"] = tempfile.mkdtemp(dir=destinations()[0].folder)
    if gpu:
        settings["arch"] = gpu.arch
        set_variable("CUTE_DSL_ARCH", gpu.arch, undo)  # libraries read it too
        undo.enter_context(_answering_for(gpu))
    undo.enter_context(patch.multiple(dsl.envar, **settings))
    undo.enter_context(patch.object(dsl, "compile_and_cache", built))


def _watch_tracing(dsl: Any, undo: ExitStack) -> dict[str, Traced]:
    """The result gets each kernel that is traced from now on."""
    kernels: dict[str, Traced] = {}
    of_kernel, of_argument = dsl.generate_kernel_operands_and_types, dsl._generate_jit_func_args_for_known_types

    def kernel(function: Any, kernel_name: str, *given: Any, **named: Any) -> Any:
        arguments: list[tuple[str, Any, Any]] = []

        def argument(function: Any, value: Any, name: str, *given: Any, **named: Any) -> Any:
            answer = of_argument(function, value, name, *given, **named)
            arguments.append((name, value, answer[1]))  # a list of types, which our caller goes on to fill
            return answer

        with patch.object(dsl, "_generate_jit_func_args_for_known_types", argument):
            answer = of_kernel(function, kernel_name, *given, **named)
        traced = kernels[kernel_name] = Traced(f"{function.__module__}.{function.__qualname__}")
        for name, value, types in arguments:
            traced.operands += [Operand(name, str(kind)) for kind in types or ()]
            traced.constants |= {} if types else constants_of(name, value)
        if len(traced.operands) != len(answer[1]):
            traced.operands.clear()
        return answer

    undo.enter_context(patch.object(dsl, "generate_kernel_operands_and_types", kernel))
    return kernels


def _answering_for(gpu: Gpu) -> AbstractContextManager[Any]:
    """Persistent kernels ask this class for the size of their grid."""
    from cutlass.utils import HardwareInfo

    return patch.multiple(
        HardwareInfo,
        __init__=lambda *_, **__: None,
        get_device_multiprocessor_count=lambda _: gpu.processors,
        get_max_active_clusters=lambda _, cluster_size, *__, **___: gpu.processors // cluster_size,
    )
