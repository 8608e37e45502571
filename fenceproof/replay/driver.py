"""A thin layer over the CUDA driver API. Only the child process imports it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from fenceproof.ptx.syntax import Dim3
from fenceproof.replay.arena import MAP_BYTES, Tensor
from fenceproof.replay.errors import CannotRun
from fenceproof.replay.protocol import Image

# cuda.h says of all these that the process must end. Only the first sort is something that a kernel did.
_KERNEL_FAULTS = {
    "ILLEGAL_ADDRESS", "ASSERT", "HARDWARE_STACK_ERROR", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS",
    "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED", "TENSOR_MEMORY_LEAK",
}  # fmt: skip
_MACHINE_FAULTS = {
    "ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "CONTAINED", "LAUNCH_TIMEOUT", "MPS_CLIENT_TERMINATED",
    "EXTERNAL_DEVICE",
}  # fmt: skip
_SHORTAGES = {"OUT_OF_MEMORY", "DEINITIALIZED", "DEVICE_UNAVAILABLE", "OPERATING_SYSTEM", "UNKNOWN"}
_LOG_BYTES, _LOG_LINES = 1 << 14, 5


class DriverError(Exception):
    def __init__(self, name: str, log: str = "") -> None:
        super().__init__(f"{name}: {log}" if log else name)
        self.name, short = name, name.removeprefix("CUDA_ERROR_")
        self.is_kernel_fault = short in _KERNEL_FAULTS
        self.is_sticky = self.is_kernel_fault or short in _MACHINE_FAULTS
        self.is_refusal = not self.is_sticky and short not in _SHORTAGES  # of this module, or of this launch


def call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(getattr(status, "name", str(status)))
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
    def __init__(self, ptx: str, name: str, image: Image | None = None) -> None:
        self._module = _load(ptx, image or Image())
        self._function = call(cu.cuModuleGetFunction, self._module, name.encode())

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
        is_cooperative: bool = False,
        overlaps: bool = False,
    ) -> None:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.hStream = shared, stream
        attributes = []

        def new_attribute(name: str) -> Any:
            attributes.append(attribute := cu.CUlaunchAttribute())
            attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attribute.value

        if cluster is not None:
            size = new_attribute("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = cluster
        if is_cooperative:
            new_attribute("COOPERATIVE").cooperative = 1
        if overlaps:
            new_attribute("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        blobs = [ctypes.create_string_buffer(p.to_bytes(8, "little") if isinstance(p, int) else p) for p in parameters]
        pointers = (ctypes.c_void_p * len(blobs))(*map(ctypes.addressof, blobs))
        call(cu.cuLaunchKernelEx, config, self._function, ctypes.addressof(pointers) if blobs else 0, 0)

    def unload(self) -> None:
        call(cu.cuModuleUnload, self._module)


def _load(ptx: str, image: Image) -> Any:
    """The cubin, since ptxas built the user's binary too. A driver that refuses it may still compile the PTX."""
    logs = [f"ptxas: {_excerpt(image.log)}"] if image.log and not image.cubin else []
    if image.cubin:
        try:
            return call(cu.cuModuleLoadData, image.cubin)
        except DriverError as error:
            if not error.is_refusal:
                raise
            logs.append(f"the cubin: {error}")
    log, option = bytearray(_LOG_BYTES), cu.CUjit_option
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    try:
        return call(cu.cuModuleLoadDataEx, ptx.encode("ascii", "replace") + b"\0", 2, options, [log, len(log)])
    except DriverError as error:
        if said := log.split(b"\0")[0].decode(errors="replace"):
            logs.append(f"the driver's compiler: {_excerpt(said)}")
        raise DriverError(error.name, "; ".join(logs)) from None


def _excerpt(log: str) -> str:
    return " / ".join(log.strip().splitlines()[:_LOG_LINES])


def encode_tensor_map(tensor: Tensor, address: int) -> bytes:
    layout = tensor.layout
    element = {1: "UINT8", 2: "FLOAT16", 4: "FLOAT32", 8: "UINT64"}[layout.element_bytes]
    try:
        encoded = call(
            cu.cuTensorMapEncodeTiled,
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(layout.box),
            address,
            [cu.cuuint64_t(size) for size in tensor.shape],
            [cu.cuuint64_t(stride) for stride in tensor.strides[1:] or (0,)],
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
        if not error.is_refusal:
            raise
        cause = f"the driver refuses a tensor map with the box {list(layout.box)} ({error}); give the map in the spec"
        raise CannotRun(cause) from None
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
