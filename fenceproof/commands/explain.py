"""`fenceproof explain`"""

from __future__ import annotations

import click

from fenceproof.commands.common import use_color
from fenceproof.report.kinds import Variant, lessons, render_lesson, render_overview

_EPILOG = """\b
Examples:
  fenceproof explain
  fenceproof explain proxy-race
  fenceproof explain proxy-race --ptx wrong | fenceproof verify -
"""


@click.command("explain", epilog=_EPILOG)
@click.argument("kind", required=False, type=click.Choice(list(lessons())), metavar="[KIND]")
@click.option("--ptx", type=click.Choice(["wrong", "right"]), help="Print only this example, as a whole PTX file.")
def command(kind: str | None, ptx: Variant | None) -> None:
    """Give the rule behind a kind of finding, with a wrong and a right example. Without KIND, list the kinds."""
    if ptx is None:
        color = use_color()
        click.echo(render_lesson(kind, color=color) if kind else render_overview(color=color), nl=False, color=color)
    elif kind and lessons()[kind].example:
        click.echo(lessons()[kind].kernel(ptx), nl=False)
    else:
        raise click.UsageError("--ptx needs a KIND that has an example, such as proxy-race")
