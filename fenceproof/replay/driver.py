"""A thin layer over the CUDA driver API. Only the child process imports it."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from fenceproof.ptx.syntax import Dim3
from fenceproof.replay.arena import MAP_BYTES, CannotRun, Tensor


class DriverError(Exception):
    """Its text is the name of the CUDA error."""


def call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(getattr(status, "name", status))
    return results[0] if results else None


class Device:
    """The first visible GPU, with a current context."""

    def __init__(self) -> None:
        try:
            call(cu.cuInit, 0)
            self._handle = call(cu.cuDeviceGet, 0)
            call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, self._handle))
        except DriverError as error:
            raise CannotRun(f"no usable GPU ({error})") from None
        except Exception:  # the bindings' error for a missing library differs between their releases
            raise CannotRun("no NVIDIA driver was found") from None
        self.name: str = call(cu.cuDeviceGetName, 128, self._handle).split(b"\0")[0].decode()
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")

    def attribute(self, name: str) -> int:
        return int(
            call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._handle)
        )


class Kernel:
    def __init__(self, ptx: str, name: str, device: Device) -> None:
        try:
            self._module = call(cu.cuModuleLoadData, _assemble(ptx, device) + b"\0")
            self._function = call(cu.cuModuleGetFunction, self._module, name.encode())
        except DriverError as error:
            raise CannotRun(f"the driver does not load the kernel ({error})") from None

    def attribute(self, name: str) -> int:
        return int(
            call(cu.cuFuncGetAttribute, getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), self._function)
        )

    def set_attribute(self, name: str, value: int) -> None:
        call(
            cu.cuFuncSetAttribute, self._function, getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), value
        )

    def address_of(self, variable: str) -> int:
        return int(call(cu.cuModuleGetGlobal, self._module, variable.encode()))

    def launch(
        self,
        stream: Any,
        grid: Dim3,
        block: Dim3,
        parameters: Sequence[bytes | int],
        shared: int = 0,
        cluster: Dim3 | None = None,
    ) -> None:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.hStream = shared, stream
        if cluster is not None:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster
            config.attrs, config.numAttrs = [attribute], 1
        blobs = [ctypes.create_string_buffer(p.to_bytes(8, "little") if isinstance(p, int) else p) for p in parameters]
        pointers = (ctypes.c_void_p * len(blobs))(*map(ctypes.addressof, blobs))
        call(cu.cuLaunchKernelEx, config, self._function, ctypes.addressof(pointers) if blobs else 0, 0)

    def unload(self) -> None:
        call(cu.cuModuleUnload, self._module)


def _assemble(ptx: str, device: Device) -> bytes:
    """A cubin if ptxas is at hand, since that is what built the user's binary; else the PTX, for the driver's JIT."""
    text = ptx.encode("ascii", errors="replace")
    if shutil.which("ptxas") is None:
        return text
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_bytes(text)
        target = f"sm_{device.capability}{'a' if device.capability >= 90 else ''}"
        done = subprocess.run(["ptxas", f"-arch={target}", source, "-o", cubin], capture_output=True, check=False)
        return cubin.read_bytes() if done.returncode == 0 else text


def encode_tensor_map(tensor: Tensor, address: int) -> bytes:
    layout = tensor.layout
    element = {1: "UINT8", 2: "FLOAT16", 4: "FLOAT32", 8: "UINT64"}[layout.element_bytes]
    strides = [layout.element_bytes * size for size in accumulate(tensor.shape, mul)]
    try:
        encoded = call(
            cu.cuTensorMapEncodeTiled,
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(layout.box),
            address,
            [cu.cuuint64_t(size) for size in tensor.shape],
            [cu.cuuint64_t(stride) for stride in strides],
            [cu.cuuint32_t(size) for size in layout.box],
            [cu.cuuint32_t(1) for _ in layout.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(
                cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{layout.swizzle}B' if layout.swizzle else 'NONE'}"
            ),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    except DriverError as error:
        cause = f"the driver refuses a tensor map with the box {list(layout.box)} ({error}); give the map in the spec"
        raise CannotRun(cause) from None
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
