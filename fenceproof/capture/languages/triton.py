"""Triton and Gluon."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from fenceproof.capture.gpus import Gpu
from fenceproof.capture.spool import Keep
from fenceproof.inputs import Source, source_of_triton
from fenceproof.launch.spec import MAX_THREADS
from fenceproof.launch.triton import parameter_names


def is_package(module: Any) -> bool:
    return hasattr(module, "JITFunction")


def is_compiled(target: Any) -> bool:
    return hasattr(target, "asm") and hasattr(target, "metadata")


def source_of(kernel: Any) -> Source:
    source = source_of_triton(kernel)
    metadata = {**(source.metadata or {}), "parameters": parameter_names(kernel.asm.get("ttgir", ""))}
    if constants := getattr(getattr(kernel, "src", None), "constants", None):
        values = {kernel.src.fn.arg_names[path[0]]: value for path, value in constants.items() if len(path) == 1}
        values |= {"num_warps": metadata["num_warps"], "num_stages": metadata.get("num_stages")}
        metadata["variant"] = ", ".join(f"{name}={str(value)[:40]}" for name, value in values.items())
        source = replace(source, assumptions=(*source.assumptions, f"it is compiled with {metadata['variant']}"))
    return replace(source, metadata=metadata)


def hook(keep: Keep, gpu: Gpu | None, undo: ExitStack) -> None:
    from triton.compiler import CompiledKernel
    from triton.runtime import JITFunction

    seen: set[str] = set()
    create, launch = CompiledKernel.__init__, JITFunction.run

    def keep_once(kernel: Any) -> Any:
        if isinstance(kernel, CompiledKernel) and kernel.hash not in seen:
            seen.add(kernel.hash)
            keep(kernel)
        return kernel

    def created(kernel: Any, *arguments: Any, **options: Any) -> None:
        create(kernel, *arguments, **options)
        keep_once(kernel)

    undo.enter_context(patch.object(CompiledKernel, "__init__", created))
    # A kernel that was launched before the recording is not created again.
    undo.enter_context(patch.object(JITFunction, "run", lambda *given, **named: keep_once(launch(*given, **named))))
    if gpu:
        _do_without_gpu(gpu, undo)


def _do_without_gpu(gpu: Gpu, undo: ExitStack) -> None:
    from triton.runtime import Autotuner, driver

    tune = Autotuner.run

    def try_each(tuner: Any, *arguments: Any, **options: Any) -> Any:
        # Made-up times must reach neither the tuner's memory nor its files, where a real launch would find them.
        with patch.dict(vars(tuner), cache={}, cache_results=False, do_bench=_call_once):
            result, best = tune(tuner, *arguments, **options), tuner.best_config
        tuner.best_config = best
        return result

    undo.enter_context(patch.object(Autotuner, "run", try_each))
    undo.enter_context(patch.object(driver, "_active", _AbsentDriver(gpu)))


def _call_once(call: Callable[[], object], quantiles: Sequence[float] | None = None, **_: object) -> Any:
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


class _AbsentDriver:
    """A driver for which Triton compiles as for a real one, and whose launches do nothing."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.utils = gpu, self

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._gpu.capability, 32)

    def get_current_device(self) -> int:
        return -self._gpu.capability  # Triton keeps kernels by device, and no real one may be handed these

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(self._gpu.capability, 10)

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {
            "max_shared_mem": self._gpu.shared_bytes,
            "multiprocessor_count": self._gpu.processors,
            "max_num_regs": 1 << 16,
            "warpSize": 32,
        }

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., Any]:
        return _call_once

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def set_current_device(self, device: object) -> None:
        pass

    def load_binary(self, *_: object) -> tuple[None, int, int, int, int]:
        """No module, so Triton unloads none; a function, its registers, spills and most threads."""
        return None, 0, 32, 0, MAX_THREADS

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return lambda *_: None
