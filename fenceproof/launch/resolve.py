"""Puts one launch together. The spec comes first, then the PTX, then what its compiler knew."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product, zip_longest
from math import prod
from typing import Any

from fenceproof.errors import Undecided
from fenceproof.launch.assume import on_grid
from fenceproof.launch.demangle import short_name
from fenceproof.launch.host import HostLaunch
from fenceproof.launch.names import declared_names
from fenceproof.launch.params import check_tensor_maps, resolve_params, resolve_promises, resolve_writers
from fenceproof.launch.shape import needs_shape
from fenceproof.launch.shared import shared_layout
from fenceproof.launch.spec import MAX_CLUSTER, MAX_THREADS, Spec, parse_spec
from fenceproof.launch.tables import Document
from fenceproof.launch.triton import triton_launch
from fenceproof.launch.types import Launch, Operation
from fenceproof.ptx.operands import leaves
from fenceproof.ptx.syntax import Dim3, Function, Register


def resolve_launch(kernel: Function, spec: Spec | None, metadata: Mapping[str, Any] | None = None) -> Launch:
    """Raises `InputError` if the spec does not fit the kernel, and `Undecided` if nothing gives the block."""
    spec = (spec or Spec(Document("<spec>"))).for_kernel(kernel.name)
    host = host_launch(kernel, metadata)
    names = _names(kernel, spec, host)
    spec = spec.bound(names)
    assumptions: list[str] = []
    params = resolve_params(kernel, spec, assumptions)
    check_tensor_maps(kernel, spec)
    cluster = _cluster(kernel, spec, host, assumptions)
    block = _block(kernel, spec, host, assumptions)

    dynamic_shared = host.dynamic_shared if spec.dynamic_shared is None else spec.dynamic_shared
    has_dynamic = any(variable.space == "shared" and variable.size is None for variable in kernel.variables)
    if spec.dynamic_shared is None and has_dynamic:
        assumptions.append(
            "dynamic shared memory is as large as the hardware allows"
            if dynamic_shared is None
            else f"dynamic shared memory has {dynamic_shared} bytes, from {host.origin}"
        )
    if inferred := [
        str(position) for position, offset in host.tensor_maps if (position, offset) not in spec.tensor_maps
    ]:
        subject = "maps of parameters" if len(inferred) > 1 else "map of parameter"
        assumptions.append(f"{host.origin} gives the tensor {subject} {', '.join(inferred)}")
    assumptions += [f"{relation.text}, from the spec" for relation in spec.relations]
    known = {
        "block": (spec.block, kernel.reqntid, host.block),
        "cluster": (spec.cluster, kernel.reqnctapercluster, host.cluster, not _uses_clusters(kernel)),
    }
    grid = _grid(kernel, spec, host, cluster, assumptions)
    relations = [on_grid(relation.expression, grid) if grid else relation.expression for relation in spec.relations]
    promises = resolve_promises(kernel, spec, params)
    # A buffer has an element, so its bounds leave room for one.
    relations += [Operation("<=", pair) for said in promises.values() for pair in product(said.lows, said.highs)]
    grid_relations = tuple(relation for relation in relations if on_grid(relation, (1, 1, 1)) != relation)
    return Launch(
        block,
        cluster,
        grid,
        dynamic_shared,
        shared_layout(kernel, dynamic_shared),
        params,
        {**host.tensor_maps, **spec.tensor_maps},
        tuple(1 if relation in grid_relations else relation for relation in relations),
        tuple(assumptions),
        frozenset(name for name, sources in known.items() if not any(sources)),
        spec.accepted,
        written_by=resolve_writers(kernel, spec),
        names=names,
        grid_relations=grid_relations,
        promises=promises,
        shared_parts=(spec.shared_parts or host.shared_parts) if has_dynamic else (),
    )


def host_launch(kernel: Function, metadata: Mapping[str, Any] | None) -> HostLaunch:
    """From Triton's metadata, or from the text of a `spec` that was taken from some `origin`."""
    if not metadata or "spec" not in metadata:
        return triton_launch(kernel, metadata)
    spec = parse_spec(metadata["spec"], metadata["origin"]).for_kernel(kernel.name)
    shape = spec.block, spec.cluster, spec.grid, spec.dynamic_shared
    return HostLaunch(metadata["origin"], *shape, spec.tensor_maps, spec.names, spec.shared_parts)


def _names(kernel: Function, spec: Spec, host: HostLaunch) -> tuple[str, ...]:
    if len(spec.names) > len(kernel.params):
        cause = f"`names` has {len(spec.names)}, but `{short_name(kernel.name)}` has {len(kernel.params)} parameters"
        raise spec.document.error(("names",), cause)
    choices = zip_longest(spec.names, host.names[: len(kernel.params)], declared_names(kernel), fillvalue="")
    return tuple(given or compiled or declared for given, compiled, declared in choices)


def _block(kernel: Function, spec: Spec, host: HostLaunch, assumptions: list[str]) -> Dim3:
    if spec.block:
        name = short_name(kernel.name)
        if kernel.reqntid and spec.block != kernel.reqntid:
            raise spec.document.error(
                ("launch", "block"), f"`{name}` needs the block {list(kernel.reqntid)} (`.reqntid`)"
            )
        if kernel.maxntid and prod(spec.block) > prod(kernel.maxntid):
            cause = f"`{name}` takes at most {prod(kernel.maxntid)} threads (`.maxntid`)"
            raise spec.document.error(("launch", "block"), cause)
        return spec.block
    sources = {"`.reqntid`": kernel.reqntid, host.origin: host.block, "the limit `.maxntid`": kernel.maxntid}
    for source, block in sources.items():
        if block and prod(block) > MAX_THREADS:
            raise Undecided(f"{source} gives a block of more than {MAX_THREADS} threads", kernel.line)
        if block and block is kernel.maxntid and block[1:] == (1, 1) and needs_shape(kernel):
            cause = f"the PTX gives {block[0]} threads but not their shape, and the kernel reads `threadIdx.y` or `.z`"
            raise Undecided(cause, kernel.line, _block_remedy(f"[32, {max(1, block[0] // 32)}, 1]"))
        if block:
            assumptions.append(f"the block is {list(block)}, from {source}")
            return block
    raise Undecided("the PTX does not show the block size", kernel.line, _block_remedy("[128, 1, 1]"))


def _block_remedy(example: str) -> str:
    return f"put the block of your launch in the spec (`fenceproof init` writes one):\n[launch]\nblock = {example}"


def _cluster(kernel: Function, spec: Spec, host: HostLaunch, assumptions: list[str]) -> Dim3:
    required = kernel.reqnctapercluster
    if spec.cluster and required and spec.cluster != required:
        cause = f"`{short_name(kernel.name)}` needs the cluster {list(required)} (`.reqnctapercluster`)"
        raise spec.document.error(("launch", "cluster"), cause)
    cluster = spec.cluster or required or host.cluster or (1, 1, 1)
    if prod(cluster) > MAX_CLUSTER:
        raise Undecided(f"`.reqnctapercluster` gives a cluster of more than {MAX_CLUSTER} CTAs", kernel.line)
    if not spec.cluster:
        if prod(cluster) > 1:
            source = "`.reqnctapercluster`" if required else host.origin
            assumptions.append(f"the cluster is {list(cluster)}, from {source}")
        elif not (required or host.cluster) and _uses_clusters(kernel):
            assumptions.append("a cluster is one CTA; if the launch has larger ones, give `cluster` in the spec")
    return cluster


def _grid(kernel: Function, spec: Spec, host: HostLaunch, cluster: Dim3, assumptions: list[str]) -> Dim3 | None:
    if host.grid and not (spec.grid or spec.cluster or kernel.blocks_are_clusters):
        assumptions.append(f"the grid is {list(host.grid)}, from {host.origin}")
        return host.grid
    if spec.grid and kernel.blocks_are_clusters:
        x, y, z = (count * size for count, size in zip(spec.grid, cluster, strict=True))
        assumptions.append(f"the spec's grid counts clusters (`.blocksareclusters`), so it has {[x, y, z]} CTAs")
        return x, y, z
    if spec.grid and any(ctas % size for ctas, size in zip(spec.grid, cluster, strict=True)):
        raise spec.document.error(("launch", "grid"), f"the grid is not a multiple of the cluster {list(cluster)}")
    return spec.grid


def _reads(kernel: Function, prefixes: tuple[str, ...]) -> bool:
    operands = (o for i in kernel.instructions if i.opcode.startswith(("mov.", "cvt.")) for o in leaves(i.operands))
    return any(isinstance(operand, Register) and operand.name.startswith(prefixes) for operand in operands)


def _uses_clusters(kernel: Function) -> bool:
    opcodes = {instruction.opcode for instruction in kernel.instructions}
    marks = ("barrier.cluster", "mapa", "multicast", "cta_group::2")
    return any(mark in opcode for opcode in opcodes for mark in marks) or _reads(kernel, ("%cluster", "%ncluster"))
