"""The `evenstep` command. Commands import torch only when they run, which keeps `--help` quick."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from evenstep_policy.errors import EvenstepError
from evenstep_service.commands import cache, policies
from evenstep_service.commands.evaluate import EvalCommand
from evenstep_service.config.command import Command
from evenstep_service.config.flags import flag
from evenstep_service.config.nvidia_flags import ServeCommand
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import one_line

# Each is a function in the module of its name.
_COMMANDS = "serve build demo infer info verify doctor bench capacity replay export generate evaluate"
_CLASSES = {"serve": ServeCommand, "evaluate": EvalCommand}

app = typer.Typer(
    help="Serve Cosmos3 and pi05 robot policies from prebuilt engines that cover every prompt length.",
    epilog="`evenstep COMMAND --help` shows the usual flags, and --help-all every flag.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the help panels cut long flag names short on an 80-column terminal
)
for name in _COMMANDS.split():
    function = getattr(import_module(f"{__name__}.{name}"), name)
    app.command("eval" if name == "evaluate" else name, cls=_CLASSES.get(name, Command))(function)
app.add_typer(policies.app, name="policies")
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        from evenstep_service.messages import SERVER_VERSION

        typer.echo(f"evenstep {SERVER_VERSION}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[bool, flag("Print the version.", "--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    pass


def main() -> None:
    if sys.argv[1:2] != ["serve"]:  # which has flags for its log
        configure_logging()
    try:
        app(prog_name="evenstep")
    except EvenstepError as error:
        sys.exit(f"error: {one_line(str(error))}")
