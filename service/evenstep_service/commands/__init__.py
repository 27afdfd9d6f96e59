"""The `evenstep` command. Commands import torch and gRPC only when they run, which keeps `--help` quick."""

import sys
from typing import Annotated

import typer

from evenstep_policy.errors import EvenstepError
from evenstep_service.commands import (
    bench,
    build,
    cache,
    capacity,
    demo,
    doctor,
    evaluate,
    export,
    generate,
    infer,
    info,
    replay,
    serve,
    verify,
)
from evenstep_service.config.command import Command
from evenstep_service.config.nvidia_flags import ServeCommand
from evenstep_service.observability.terminal import one_line

app = typer.Typer(
    help="Serve Cosmos3 robot policies from prebuilt engines that cover every prompt length.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the help panels cut long flag names short on an 80-column terminal
)
app.command(cls=ServeCommand)(serve.serve)
for command in (
    build.build,
    demo.demo,
    infer.infer,
    info.info,
    verify.verify,
    doctor.doctor,
    bench.bench,
    capacity.capacity,
    replay.replay,
    export.export,
    generate.generate,
):
    app.command(cls=Command)(command)
app.command("eval", cls=Command)(evaluate.evaluate)
for registered in cache.app.registered_commands:
    registered.cls = Command
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        from evenstep_service.messages import SERVER_VERSION

        typer.echo(f"evenstep {SERVER_VERSION}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="evenstep")
    except EvenstepError as error:
        sys.exit(f"error: {one_line(str(error))}")
