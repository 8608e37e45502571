"""Parameters that tell a barrier how many bytes to expect. The host computes them from the boxes of its tensor maps."""

from __future__ import annotations

from fenceproof.analyze.flow import Node
from fenceproof.analyze.kernel import Kernel
from fenceproof.analyze.origins import param_key
from fenceproof.isa.effects import Access, Arrive, BulkCopy
from fenceproof.launch.types import ParamKey


def free_byte_parameters(kernel: Kernel) -> dict[Node, ParamKey]:
    """Those that the spec leaves out, by the instruction that expects them."""
    flow, found = kernel.flow, {}
    copies_tensors = any(isinstance(node.effect, BulkCopy) and node.effect.coordinates for node in flow.nodes)
    for node in flow.nodes if copies_tensors else ():
        expects = node.effect.expects if isinstance(node.effect, Arrive) else None
        writers = flow.writers.get(expects, ()) if expects else ()
        if len(writers) == 1 and isinstance(read := writers[0].effect, Access) and read.ref.space == "param":
            start = (kernel.origins.constant(read.ref.slot) or 0) + read.ref.offset
            key = param_key(start + read.results.index(expects or 0) * read.element)
            only_expected = all(isinstance(reader.effect, Arrive) for reader in flow.readers[expects or 0])
            if key not in kernel.launch.params and only_expected:
                found[node] = key
    return found
