"""`fenceproof init`"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from fenceproof.analyze.map_parameters import map_parameters
from fenceproof.cli import say
from fenceproof.commands import common
from fenceproof.commands.outputs import write_file
from fenceproof.errors import InputError, Undecided
from fenceproof.inputs import Source, collect
from fenceproof.inputs.kernels import checked_kernel, unmatched
from fenceproof.launch import find_spec, parse_spec
from fenceproof.launch.demangle import names_kernel, short_name
from fenceproof.launch.template import Described, spec_template, spec_template_of_several
from fenceproof.ptx import parse
from fenceproof.run.batch import within_limits

_EPILOG = """\b
Examples:
  fenceproof init kernel.ptx
  fenceproof init gemm.cu --kernel 'gemm<128*' --nvcc-flags '-Iinclude'"""


@click.command("init", epilog=_EPILOG)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--kernel", "pattern", metavar="NAME", help="The kernels to describe. Default: all.")
@common.nvcc_flags_option
@common.timeout_option
@common.memory_option
def command(file: Path, pattern: str | None, nvcc_flags: tuple[str, ...], timeout: float, memory: int) -> None:
    """Write FILE.toml, a commented spec with all that can be inferred. An existing one is never overwritten."""
    output, hidden = file.with_suffix(".toml"), find_spec(file)
    if output.exists():
        raise InputError(str(output), None, "this file exists, and is left as it is")
    if file.suffix == ".json":
        raise InputError(str(file), None, "a spec belongs to one source file; name that")
    sources = collect(file, parse_spec(""), nvcc_flags=nvcc_flags, timeout=timeout)
    text, remark = within_limits(partial(_spec_for, str(file), sources, pattern), str(file), timeout, memory)
    write_file(output, text, overwrite=False)
    say(f"wrote {output}" + (f", which is now read in place of {hidden}" if hidden else ""))
    if remark:
        say(remark)


def _spec_for(file: str, sources: Sequence[Source], pattern: str | None) -> tuple[str, str]:
    """Its text, and what to say of it."""
    modules = [(source, parse(source.text, source.file)) for source in sources]
    entries = {entry.name: (source, module, entry) for source, module in modules for entry in module.entries}
    if not entries:
        raise InputError(file, None, "this PTX has no kernel (no `.entry`)")
    if errors := unmatched([pattern or "*"], list(entries), file):
        raise errors[0]
    try:
        chosen = [
            Described(
                checked_kernel(module, entry),
                map_parameters,
                source.metadata,
                _launched_at(source, name),
                source.names.get(name, ()),
            )
            for name, (source, module, entry) in entries.items()
            if names_kernel(pattern or "*", name)
        ]
        if len(chosen) > 1:
            return spec_template_of_several(chosen), f"it has a table for {len(chosen)} of {len(entries)} kernels"
        text = spec_template(chosen[0], name_kernel=len(entries) > 1)
    except Undecided as error:
        raise InputError(file, error.line, error.cause) from None
    name = short_name(chosen[0].kernel.name)
    remark = f"it describes `{name}`, one of {len(entries)} kernels, and `verify` will check only that one"
    return text, remark if len(entries) > 1 else ""


def _launched_at(source: Source, kernel: str) -> str:
    return next((shape.origin for shape in source.launches.get(kernel, ()) if shape.block), "")
