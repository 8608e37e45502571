"""`fenceproof init`"""

from __future__ import annotations

from pathlib import Path

import click

from fenceproof.commands import common
from fenceproof.errors import InputError, Undecided
from fenceproof.inputs import collect
from fenceproof.inputs.kernels import unmatched
from fenceproof.launch import find_spec, parse_spec
from fenceproof.launch.demangle import names_kernel, short_name
from fenceproof.launch.template import spec_template
from fenceproof.ptx import kernel_of, parse

_EPILOG = """\b
Examples:
  fenceproof init kernel.ptx
  fenceproof init gemm.cu --kernel 'gemm<128*' --nvcc-flags '-Iinclude'"""


@click.command("init", epilog=_EPILOG)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--kernel", "pattern", metavar="NAME", help="The kernel to describe, if FILE has several.")
@common.nvcc_flags_option
def command(file: Path, pattern: str | None, nvcc_flags: tuple[str, ...]) -> None:
    """Write FILE.toml, a commented spec with all that can be inferred. An existing one is never overwritten."""
    output, hidden = file.with_suffix(".toml"), find_spec(file)
    if output.exists():
        raise InputError(str(output), None, "this file exists, and is left as it is")
    sources = collect(file, parse_spec(""), nvcc_flags=nvcc_flags)
    modules = [(source, parse(source.text, source.file)) for source in sources]
    entries = {entry.name: (source, module, entry) for source, module in modules for entry in module.entries}
    if not entries:
        raise InputError(str(file), None, "this PTX has no kernel (no `.entry`)")
    if errors := unmatched([pattern or "*"], list(entries), str(file)):
        raise errors[0]
    chosen = [name for name in entries if names_kernel(pattern or "*", name)]
    source, module, entry = entries[chosen[0]]
    try:
        text = spec_template(kernel_of(module, entry), source.metadata, name_kernel=len(entries) > 1)
    except Undecided as error:
        raise InputError(source.file, error.line, error.cause) from None
    common.write_file(output, text, overwrite=False)
    click.echo(f"wrote {output}" + (f", which is now read in place of {hidden}" if hidden else ""))
    if len(entries) > 1:
        click.echo(
            f"it describes `{short_name(entry.name)}`, one of {len(entries)} kernels, and `verify` will check only that"
            " one; `--kernel` chooses another"
        )
