"""Launches batches on the GPU and compares what they leave in global memory. Only the child process imports it."""

from __future__ import annotations

import ctypes
import time
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from fenceproof.replay import helpers, snippets
from fenceproof.replay.driver import Device, DriverError, Kernel, call, encode_tensor_map
from fenceproof.replay.errors import CannotRun, MachineFailed
from fenceproof.replay.protocol import Answer, Batch, Difference, Job, Tally
from fenceproof.replay.snippets import Setting
from fenceproof.replay.steering import Steering, Traffic

INPUT_SETS = 2  # used in turn, so that what the last run left in a cache or in shared memory is wrong
MAX_HANGS = 3
BATCH_SECONDS = 10.0
SENTRY_PATIENCES = 6  # the sentry comes after the watchdogs, since its trap costs a new process
EARLIER_CTAS, EARLIER_PAUSE, STALE_BYTE = 32, 500_000, 0x47  # of an overlapped launch; the pause is in nanoseconds


@dataclass(frozen=True, slots=True)
class _Loaded:
    kernel: Kernel
    shared: int
    sentry: Kernel
    steering: Steering


class _KernelEnded(Exception):
    """The kernel under test, or the sentry on its behalf, took the context down. The text names the error."""


def _allocate(size: int) -> int:
    return int(call(cu.cuMemAlloc, size))


def _pinned(words: int) -> NDArray[np.uint32]:
    """Host memory that the GPU writes directly, so that it can still be read after a trap."""
    address = int(call(cu.cuMemHostAlloc, 4 * words, cu.CU_MEMHOSTALLOC_DEVICEMAP))
    array: NDArray[np.uint32] = np.ctypeslib.as_array((ctypes.c_uint32 * words).from_address(address))
    array[:] = 0
    return array


def _upload(address: int, data: NDArray[Any]) -> None:
    call(cu.cuMemcpyHtoD, address, data, data.nbytes)
    call(cu.cuCtxSynchronize)


def _word_at(address: int) -> int:
    word = np.zeros(1, np.uint32)
    call(cu.cuMemcpyDtoH, word, address, 4)
    return int(word[0])


def runs_on(architecture: tuple[int, str], capability: int) -> bool:
    number, suffix = architecture
    if suffix == "a":
        return capability == number
    return capability >= number and (suffix != "f" or capability // 10 == number // 10)


class Gpu:
    def __init__(self, job: Job) -> None:
        self.job, self.device = job, Device()
        if not runs_on(job.architecture, self.device.capability):
            target = "sm_{}{}".format(*job.architecture)
            raise CannotRun(f"the kernel is for {target}, and the {self.device.name} is sm_{self.device.capability}")
        arena = job.arena
        self._main, self._side = (call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING) for _ in range(2))
        self._live, self._scratch = _allocate(arena.size), _allocate(snippets.GLOBAL_SCRATCH)
        self._inputs = [_allocate(arena.size) for _ in range(INPUT_SETS)]
        self._expected = [_allocate(arena.size) for _ in range(INPUT_SETS)]
        for seed, address in enumerate(self._inputs):
            _upload(address, arena.contents(self._live, encode_tensor_map, seed if job.random_data else None))
        _upload(self._scratch, np.array([self._live + at for at in arena.sectors(snippets.PRIMED)], np.uint64))
        self._parameters = arena.parameters(self._live, encode_tensor_map)
        self._record = _pinned(2 + snippets.RECORDED_CTAS * prod(job.block))
        self._state = _allocate(4)
        self._differences = np.zeros((len(arena.regions) + 1, 2), np.uint64)
        self._device_differences = _allocate(self._differences.nbytes)
        self._compare = Kernel(helpers.COMPARE, "compare")
        self._sentries: dict[Traffic | None, Kernel] = {}
        self._patience = job.patience
        self._earlier: Kernel | None = None
        spans = [(region.offset, region.offset + region.size) for region in arena.regions if region.is_late]
        self._late_spans = _allocate(16 * len(spans) + 16)
        _upload(self._late_spans, np.array([*(span for span in spans if span[1]), (0, 0)], np.uint64))
        self._multiprocessors = self.device.attribute("MULTIPROCESSOR_COUNT")
        self._compared: list[int] = []  # indices of regions

    def run(self, batch: Batch) -> Answer:
        """Only what happens while the kernel under test runs is held against it."""
        try:
            loaded = self._load(batch)
        except DriverError as error:
            if error.is_refusal:
                raise CannotRun(f"the driver refuses the kernel ({error})") from None
            raise MachineFailed(f"the driver failed while it loaded the kernel ({error})") from None
        tally, end = Tally(), time.monotonic() + BATCH_SECONDS
        if batch.is_reference:
            self._compared = list(range(len(self.job.arena.regions)))
        try:
            while tally.runs < batch.runs and tally.hung < MAX_HANGS:
                tally += self._run_once(loaded, tally.runs, batch.is_reference)
                if time.monotonic() > end and not batch.is_reference:
                    break
            loaded.kernel.unload()
            return Answer(self._conclude_reference(tally) if batch.is_reference else tally)
        except _KernelEnded as error:
            last = Tally(1, hung=1, stuck=self._stuck()) if self._record[0] else Tally(1, trapped=1, error=str(error))
            return Answer(tally + last, context_lost=True)
        except DriverError as error:
            raise MachineFailed(f"the driver failed ({error})") from None

    def _conclude_reference(self, tally: Tally) -> Tally:
        if tally.failures:
            self._compared = []
            return tally
        unstable = tuple(r.label for i, r in enumerate(self.job.arena.regions) if i not in self._compared)
        return tally + Tally(unstable=unstable, is_idle=not self._wrong_regions(self._expected[0], self._inputs[0]))

    def _load(self, batch: Batch) -> _Loaded:
        steering, self._patience = batch.steering, self.job.patience * batch.leniency
        kernel = Kernel(batch.ptx, self.job.kernel, batch.image)
        static = kernel.attribute("SHARED_SIZE_BYTES")
        room = self.device.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static - snippets.SHARED_SCRATCH
        own = room if self.job.dynamic_shared is None else self.job.dynamic_shared
        needs_scratch = any(nudge.action in snippets.NEEDS_SHARED_SCRATCH for nudge in steering.nudges)
        is_borrowed = needs_scratch and own > room
        shared = own + snippets.SHARED_SCRATCH * (needs_scratch and not is_borrowed)
        kernel.set_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared)
        if self.job.cluster is not None and prod(self.job.cluster) > 8:
            kernel.set_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if steering.neighbours not in self._sentries:
            self._sentries[steering.neighbours] = Kernel(helpers.sentry(steering.neighbours), "sentry")
        loaded = _Loaded(kernel, shared, self._sentries[steering.neighbours], steering)
        if steering.neighbours and not self._share_an_sm(loaded, static):
            raise CannotRun("the kernel leaves no room on an SM for a second one")
        for each in (kernel, loaded.sentry):  # two kernels share an SM only if they split its memory alike
            each.set_attribute("PREFERRED_SHARED_MEMORY_CARVEOUT", 100)
        self._launch_sentry(loaded, state=0)
        if steering.overlaps:
            self._launch_earlier(self._live)
        self._launch(loaded)
        call(cu.cuCtxSynchronize)
        # Barriers tend to lie at either end of a kernel's shared memory, so it is the middle that is borrowed.
        self._configure(kernel, static, own // 2 if is_borrowed else own, is_borrowed)
        self._configure(loaded.sentry, 0, 0, False)
        _upload(kernel.address_of(snippets.DIALS_NAME), np.array(steering.dials or [(0, 0)], np.uint32))
        return loaded

    def _share_an_sm(self, loaded: _Loaded, static_shared: int) -> bool:
        """If they do not, the neighbours would keep the kernel from starting, which looks like a hang."""
        others = helpers.SENTRY_THREADS[loaded.steering.neighbours]
        pair = ((loaded.kernel, prod(self.job.block)), (loaded.sentry, others))
        # Registers come in eights, and warps are spread over four partitions.
        registers = sum(
            -(-kernel.attribute("NUM_REGS") // 8) * 8 * -(-threads // 128) * 128 for kernel, threads in pair
        )
        reserved = 2 * (self.device.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK") + 256)
        needs = {
            "MAX_REGISTERS_PER_MULTIPROCESSOR": registers,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": static_shared + loaded.shared + snippets.SHARED_SCRATCH + reserved,
            "MAX_THREADS_PER_MULTIPROCESSOR": sum(threads for _, threads in pair),
        }
        return all(need <= self.device.attribute(limit) for limit, need in needs.items())

    def _configure(self, kernel: Kernel, static_shared: int, shared_scratch: int, is_borrowed: bool) -> None:
        digests = self.job.arena.digests
        settings = {
            Setting.RECORD: self._record.ctypes.data,
            Setting.SCRATCH: self._scratch,
            Setting.PATIENCE: int(self._patience * 1e9) >> 10,
            Setting.STATIC_SHARED: static_shared,
            Setting.SHARED_SCRATCH: shared_scratch,
            Setting.IS_BORROWED: is_borrowed,
            Setting.DIGESTS: self._live + digests.offset if digests else 0,
        }
        _upload(kernel.address_of(snippets.SETTINGS_NAME), np.array([settings[key] for key in Setting], np.uint64))

    def _launch(self, loaded: _Loaded) -> None:
        job = self.job
        options = loaded.shared, job.cluster, job.is_cooperative, loaded.steering.overlaps
        loaded.kernel.launch(self._main, job.grid, job.block, self._parameters, *options)

    def _launch_sentry(self, loaded: _Loaded, state: int) -> None:
        neighbours = loaded.steering.neighbours
        ctas, threads = self._multiprocessors if neighbours else 1, helpers.SENTRY_THREADS[neighbours]
        limit = int(SENTRY_PATIENCES * self._patience * 1e9)
        loaded.sentry.launch(self._side, (ctas, 1, 1), (threads, 1, 1), (state, limit), snippets.SHARED_SCRATCH)

    def _launch_earlier(self, inputs: int) -> None:
        self._earlier = self._earlier or Kernel(helpers.EARLIER_LAUNCH, "earlier")
        parameters = self._live, inputs, self._late_spans, EARLIER_PAUSE
        self._earlier.launch(self._main, (EARLIER_CTAS, 1, 1), (1024, 1, 1), parameters)

    def _reset(self, steering: Steering, inputs: int) -> None:
        call(cu.cuMemcpyDtoDAsync, self._live, inputs, self.job.arena.size, self._main)
        for region in self.job.arena.regions:
            if steering.overlaps and region.is_late:
                call(cu.cuMemsetD8Async, self._live + region.offset, STALE_BYTE, region.size, self._main)
        if steering.cold:
            spared = snippets.PRIME_LIST
            call(cu.cuMemsetD8Async, self._scratch + spared, 0, snippets.GLOBAL_SCRATCH - spared, self._main)
        call(cu.cuMemsetD32Async, self._state, helpers.IDLE, 1, self._main)
        call(cu.cuStreamSynchronize, self._main)

    def _execute(self, loaded: _Loaded, inputs: int) -> None:
        self._launch_sentry(loaded, self._state)
        call(cu.cuMemsetD32Async, self._state, helpers.RUNNING, 1, self._main)
        if loaded.steering.overlaps:
            self._launch_earlier(inputs)
        self._launch(loaded)
        try:
            call(cu.cuMemsetD32Async, self._state, helpers.DONE, 1, self._main)
            call(cu.cuCtxSynchronize)
        except DriverError as error:
            if not error.is_kernel_fault:
                raise
            raise _KernelEnded(error.name) from None
        finally:
            if stub := int(self._record[1]):
                raise MachineFailed(f"this launch calls `{self.job.stubs[stub - 1]}`, which is in another module")

    def _run_once(self, loaded: _Loaded, number: int, is_reference: bool) -> Tally:
        inputs, expected = self._inputs[number % INPUT_SETS], self._expected[number % INPUT_SETS]
        self._reset(loaded.steering, inputs)
        self._execute(loaded, inputs)
        if self._record[0]:
            stuck = self._stuck()
            self._record[:] = 0
            return Tally(1, hung=1, stuck=stuck)
        if is_reference and number < INPUT_SETS:
            call(cu.cuMemcpyDtoDAsync, expected, self._live, self.job.arena.size, self._main)
            return Tally(1)
        wrong = self._wrong_regions(self._live, expected)
        if is_reference:
            self._compared = [index for index in self._compared if index not in wrong]
        if is_reference or not wrong:
            return Tally(1)
        region = self.job.arena.regions[wrong[0]]
        count, complement = map(int, self._differences[wrong[0]])
        offset = (1 << 64) - 1 - complement
        words = (_word_at(base + region.offset + offset) for base in (self._live, expected))
        return Tally(1, wrong=1, difference=Difference(region.label, count, offset, *words))

    def _wrong_regions(self, actual: int, expected: int) -> list[int]:
        call(cu.cuMemsetD8Async, self._device_differences, 0, self._differences.nbytes, self._main)
        for index in self._compared:
            region = self.job.arena.regions[index]
            result = self._device_differences + 16 * index
            parameters = (actual + region.offset, expected + region.offset, region.size, result)
            self._compare.launch(self._main, (min(region.size // 4096 + 1, 2048), 1, 1), (256, 1, 1), parameters)
        call(cu.cuMemcpyDtoHAsync, self._differences, self._device_differences, self._differences.nbytes, self._main)
        call(cu.cuStreamSynchronize, self._main)
        return [index for index in self._compared if self._differences[index, 0]]

    def _stuck(self) -> dict[int, tuple[int, ...]]:
        lines = self._record[2:].reshape(snippets.RECORDED_CTAS, -1)
        return {int(n): tuple(np.flatnonzero((lines == n).any(axis=0)).tolist()) for n in np.unique(lines) if n}
