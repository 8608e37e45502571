"""Times SentryWard on a kernel. It takes one size at a time, so the spec becomes one concrete launch."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click
from timing import measure

from fenceproof.inputs import collect, targets_of

SIZE = 256  # a parameter with a range gets the allowed value nearest to this
EXTENT = 4096  # of a tensor whose shape the spec leaves out
MEBIBYTES = 4096
ATTEMPTS = 8
DECIDED = ("race_free", "not_wellsynced", "potential_race", "invalid_lifecycle")
ELEMENT_TYPES = {1: "u8", 2: "f16", 4: "f32", 8: "f64"}


@dataclass(frozen=True)
class Answer:
    result: str
    seconds: float

    @property
    def decided(self):
        return self.result in DECIDED

    def __str__(self):
        return f"`{self.result}`, {self.seconds:.2f}" if self.decided else f"`{self.result}`"


def place(key):
    return {"parameter": key[0], "offset": key[1]}


def storage(key):
    return {**place(key), "object": f"object_{key[0]}_{key[1]}"}


def argument(key, param):
    value = min(max(SIZE + -SIZE % param.multiple_of, param.low), param.high)
    return {**place(key), "type": f"{'s' if value < 0 else 'u'}{8 * param.size}", "value": value}


def descriptor(key, tensor_map):
    shape = tensor_map.shape or [EXTENT if side > 1 else 1 for side in tensor_map.box]
    strides = [tensor_map.element_bytes]
    for side in shape[:-1]:
        strides.append(strides[-1] * side)
    return {
        **storage(key),
        "element_type": ELEMENT_TYPES[tensor_map.element_bytes],
        "rank": len(shape),
        "base_byte_offset": 0,
        "global_shape": shape,
        "box_shape": tensor_map.box,
        "coordinate_strides_bytes": strides,
        "element_strides": [1] * len(shape),
        "swizzle": f"{tensor_map.swizzle}B" if tensor_map.swizzle else "none",
        "interleave": "none",
        "oob_fill": "zero",
    }


def input_of(ptx):
    (target,) = targets_of(collect(ptx)[0])
    launch = target.launch
    buffers = [key for key, param in launch.params.items() if param.buffer]
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": target.entry.name,
        "launch": {
            "grid_dim": launch.cluster,  # its time grows with the grid, so it gets the smallest
            "block_dim": launch.block,
            "cluster_dim": launch.cluster,
            "dynamic_shared_bytes": launch.dynamic_shared or 0,
        },
        "declarations": [
            *({**storage(key), "type": "pointer", "space": "global"} for key in buffers),
            *({**storage(key), "type": "tensor_map"} for key in launch.tensor_maps),
        ],
        "arguments": [argument(key, param) for key, param in launch.params.items() if not param.buffer],
        "tma_descriptors": [descriptor(key, tensor_map) for key, tensor_map in launch.tensor_maps.items()],
    }


def lacking(report):
    """The value 0 for each parameter that the spec leaves free and SentryWard asks for."""
    details = (diagnostic.get("details", {}) for diagnostic in report.get("diagnostics", ()))
    return [
        {"parameter": field["parameter"], "offset": field["offset"], "type": f"u{8 * field['bytes']}", "value": 0}
        for detail in details
        for field in detail.get("required_parameters", ())
    ]


def ask(command, ptx, timeout, trips=None):
    """Only the last attempt is timed. `trips` replaces the value of the last scalar parameter."""
    launch = input_of(ptx)
    if trips is not None:
        launch["arguments"][-1]["value"] = trips
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input.json")
        for _ in range(ATTEMPTS):
            path.write_text(json.dumps(launch))
            run = measure(command, ptx, "--input", path, "--timeout", timeout, "--memory-limit-mib", MEBIBYTES)
            try:
                report = json.loads(run.output)
            except ValueError:
                return Answer(f"exit {run.status}", run.seconds)
            if not (more := lacking(report)):
                break
            launch["arguments"] += more
    codes = [diagnostic.get("code") for diagnostic in report.get("diagnostics", ())]
    click.echo(f"{ptx}: SentryWard {report['result']} {codes[:1]}, {run.seconds:.2f} s", err=True)
    return Answer(report["result"], run.seconds)
