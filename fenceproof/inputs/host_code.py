"""Reads launches from the host compiler's own output, so macros, templates and constants mean what they do in C++.

The host code is compiled, and never run, with a header that turns each launch into a call with one argument for each
number. After inlining and constant propagation, GCC's dump shows those that are constant.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from fenceproof.errors import InputError
from fenceproof.inputs.source import Shape
from fenceproof.launch.demangle import short_name, signature
from fenceproof.ptx.syntax import Dim3
from fenceproof.ptx.text import read_text
from fenceproof.report.sources import shown_path

# Without a guessed profile GCC inlines also into `main`, which it would take for cold.
HOST_FLAGS = (
    "-O1,-finline-small-functions,--param=early-inlining-insns=200,-fno-guess-branch-probability,"
    "-fno-semantic-interposition,-fno-lto,-g0,-fdump-tree-optimized-asmname-lineno-blocks"
)
PROBE = """\
#ifndef __CUDA_ARCH__
extern "C" void __fenceproof_launch(const void*, ...) noexcept;
#define __FENCEPROOF_INLINE extern "C" inline __attribute__((always_inline))
#define __FENCEPROOF_LAUNCH(kernel, g, b, c, shared) \\
  __fenceproof_launch(kernel, g.x, g.y, g.z, b.x, b.y, b.z, c.x, c.y, c.z, shared)
__FENCEPROOF_INLINE unsigned __cudaPushCallConfiguration(dim3 g, dim3 b, size_t shared, struct CUstream_st*) {
  __FENCEPROOF_LAUNCH(0, g, b, dim3(0, 0, 0), shared);
  return 0;
}
#define __FENCEPROOF_FUNCTION(name) \\
  __FENCEPROOF_INLINE cudaError_t name(const void* kernel, dim3 g, dim3 b, void**, size_t shared, cudaStream_t) { \\
    __FENCEPROOF_LAUNCH(kernel, g, b, dim3(0, 0, 0), shared); \\
    return cudaSuccess; \\
  }
__FENCEPROOF_FUNCTION(cudaLaunchKernel)
__FENCEPROOF_FUNCTION(cudaLaunchCooperativeKernel)
__FENCEPROOF_INLINE cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  dim3 c(0, 0, 0);
#define __FENCEPROOF_ATTRIBUTE(i) \\
  if (i < config->numAttrs && config->attrs[i].id == cudaLaunchAttributeClusterDimension) \\
    c = dim3(config->attrs[i].val.clusterDim.x, config->attrs[i].val.clusterDim.y, config->attrs[i].val.clusterDim.z);
  __FENCEPROOF_ATTRIBUTE(0) __FENCEPROOF_ATTRIBUTE(1) __FENCEPROOF_ATTRIBUTE(2) __FENCEPROOF_ATTRIBUTE(3)
  if (config->numAttrs > 4) c.x = *(volatile unsigned*)&config->numAttrs;
  __FENCEPROOF_LAUNCH(kernel, config->gridDim, config->blockDim, c, config->dynamicSmemBytes);
  return cudaSuccess;
}
// A kernel's stub must stay a call, under the kernel's name.
#undef __global__
#define __global__ __location__(global) __attribute__((noipa))
#endif
"""
_MARKER = "__fenceproof_launch"
_MAX_CHOICES = 8  # of one launch whose numbers are chosen among constants
_LAUNCH_WORDS = re.compile(r"<<\s*<|cudaLaunch")
_LOCATION = re.compile(r"\[([^\[\]]+?):(\d+):\d+[^\[\]]*\] ?")
_CALL = re.compile(r"(?:\S+ = )?([\w$]+) \((.*)\);")
_CHOICE = re.compile(r"# (\S+) = PHI <(.*)>")
_COPY = re.compile(r"(\S+) = (?:\((?:unsigned int|long unsigned int|size_t)\) )?([\w.]+(?:\(D\))?);")
_STATIC = re.compile(r"_ZL|_GLOBAL__N_|\dL\d")


def may_launch(path: Path) -> bool:
    try:
        return bool(_LAUNCH_WORDS.search(read_text(path)))
    except InputError:
        return False


@dataclass(frozen=True, slots=True)
class _Call:
    callee: str
    arguments: list[str]
    place: str


@dataclass(slots=True)
class _Block:
    predecessors: list[str]
    calls: list[_Call] = field(default_factory=list)


class HostCode:
    def __init__(self, dump: str, folder: Path | None) -> None:
        self._folder = folder
        self._launches: defaultdict[str, list[tuple[str, Shape]]] = defaultdict(list)  # by the callee's signature
        for text in dump.split("\n;; Function ")[1:]:
            name = re.match(r".*\(\*?([\w$.]+), funcdef_no", text)
            if name and _MARKER in text and "__device_stub_" not in text:
                is_used = name[1] == "main" or len(re.findall(rf"\b{re.escape(name[1])}\b", dump)) > 1
                for callee, shape in self._read_function(name[1], text):
                    shape = replace(shape, is_up_to_callers=False) if is_used else shape
                    self._launches[signature(callee)].append((callee, shape))

    def launches(self, kernel: str, *, static_too: bool) -> list[Shape]:
        found = self._launches.get(signature(kernel), [])
        return [shape for callee, shape in found if static_too or not _STATIC.search(callee)]

    def _read_function(self, name: str, text: str) -> Iterator[tuple[str, Shape]]:
        blocks: dict[str, _Block] = {}
        choices: dict[str, list[str]] = {}
        for part in re.split(r"(?m)^;; +basic block ", text)[1:]:
            edges = re.search(r"pred:(.*\n(?:;; {8,}.*\n)*)", part)
            block = blocks[part.partition(",")[0]] = _Block(re.findall(r"(?m)^[; ]+(\d+)", edges[1]) if edges else [])
            for line in part.split("\n"):
                code = _LOCATION.sub("", line).strip()
                if called := _CALL.match(code):
                    block.calls.append(_Call(called[1], _split(called[2]), self._place(line)))
                elif choice := _CHOICE.match(code):
                    choices[choice[1]] = [value.rpartition("(")[0] for value in choice[2].split(", ")]
                elif copy := _COPY.match(code):
                    choices[copy[1]] = [copy[2]]
        for block in blocks.values():
            for index, call in enumerate(block.calls):
                if call.callee != _MARKER:
                    # Any call may be a kernel's. Only those that are will be asked for.
                    arguments = tuple(map(_integer, call.arguments))
                    for marker in _markers_before(block.calls[:index], block, blocks):
                        for shape in _shapes(marker, choices):
                            yield call.callee, replace(shape, arguments=arguments, origin=call.place)
                elif call.arguments[0] != "0B":
                    origin = f"the call in `{short_name(name.partition('.')[0])}`"
                    yield from ((call.arguments[0], replace(shape, origin=origin)) for shape in _shapes(call, choices))

    def _place(self, line: str) -> str:
        found = _LOCATION.search(line)
        return f"{shown_path(Path(self._folder or '', found[1]))}:{found[2]}" if found else "the host code"


def _markers_before(earlier: list[_Call], block: _Block, blocks: dict[str, _Block]) -> Iterator[_Call]:
    """The last `<<<...>>>` on each path to a call: its arguments are computed in between, maybe with branches."""
    pending, seen = [(earlier, block)], set[str]()
    while pending:
        calls, block = pending.pop()
        if markers := [call for call in calls if call.callee == _MARKER and call.arguments[0] == "0B"]:
            yield markers[-1]
            continue
        fresh = [number for number in block.predecessors if number not in seen]
        seen.update(fresh)
        pending += [(blocks[number].calls, blocks[number]) for number in fresh]


def _shapes(marker: _Call, choices: dict[str, list[str]]) -> Iterator[Shape]:
    """Where one number alone is chosen among constants, a launch for each. Two may depend on each other."""
    operands = marker.arguments[1:]
    options = [_values(operand, choices, depth=4) for operand in operands]
    is_up_to_callers = all(_integer(value) is not None or value.endswith("(D)") for v in options[3:6] for value in v)
    blocks = list(product(*options[3:6]))
    is_listed = sum(len(values) > 1 for values in options[3:6]) <= 1 and len(blocks) <= _MAX_CHOICES
    others = [values[0] if len(values) == 1 else "" for values in options]
    grid, cluster = _dimensions(others[:3]), _dimensions(others[6:9])
    # A cluster that is not constant must not pass for none, so such a launch counts as not known.
    for block in map(_dimensions, blocks) if is_listed and cluster else [None]:
        named_cluster = cluster if cluster != (0, 0, 0) else None
        yield Shape(block, named_cluster, grid, _integer(others[9]), is_up_to_callers=is_up_to_callers and not block)


def _values(operand: str, choices: dict[str, list[str]], depth: int) -> list[str]:
    """What it can be a copy of. `(D)` marks a parameter as the function got it."""
    if operand not in choices or not depth:
        return [operand]
    return list(dict.fromkeys(value for source in choices[operand] for value in _values(source, choices, depth - 1)))


def _dimensions(operands: Sequence[str]) -> Dim3 | None:
    x, y, z = map(_integer, operands)
    return None if x is None or y is None or z is None else (x, y, z)


def _integer(operand: str) -> int | None:
    return int(operand) if re.fullmatch(r"-?\d{1,20}", operand) else None


def _split(arguments: str) -> list[str]:
    """A list with a comma inside an argument comes out too long, and is then not used."""
    return arguments.split(", ") if arguments else []
