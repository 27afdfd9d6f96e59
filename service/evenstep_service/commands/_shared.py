"""What commands share: flags, and checks of what they will write, made before the work, which may take minutes."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.config.flags import PolicyFlags, flag, flag_name, option
from evenstep_service.config.options import LIMITS_HELP

Server = Annotated[str | None, flag("Ask the server at HOST:PORT instead of a checkpoint.")]
Limits = Annotated[str | None, option("limits", LIMITS_HELP)]
OnLimit = Annotated[str | None, option("on_limit", "Beyond the limits: report (default), clamp or refuse.")]
USUAL = "--checkpoint --policy --config --robot --preset --backend --precision"  # in `--help`, where a policy is run
PER_REQUEST = ("num_steps", "guidance", "shift")  # the settings that a request may change
PLOT_FORMATS = (".png", ".svg", ".pdf")


def request_settings(policy: PolicyFlags, *also: str) -> dict[str, Any]:
    """Returns the options of a request to `--server`. Refuses the policy's other flags, but for those in `also`."""
    if fixed := [name for name in policy.typed if name not in (*PER_REQUEST, "policy", *also)]:
        allowed = ", ".join(map(flag_name, PER_REQUEST))
        raise SettingsError(f"{flag_name(fixed[0])} cannot go with --server: a request can change only {allowed}")
    return {name: policy.settings.get(name) for name in PER_REQUEST} | {"policy": policy.name_on_server()}


def refuse_policy_flags(policy: PolicyFlags, server: str | None) -> None:
    if server is not None and (fixed := [name for name in policy.typed if name != "policy"]):
        raise SettingsError(f"{flag_name(fixed[0])} cannot go with --server; pass it to `evenstep serve`")


def print_columns(rows: list[list[str]]) -> None:
    """Aligns them without cutting any short, so that a script can read them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def check_finite(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise SettingsError(f"{name}: got {value}, need a finite number, 0 or more")


def check_writable(name: str, path: Path | None, *suffixes: str) -> None:
    if path and (os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK)):
        raise SettingsError(f"{name}: cannot write {path}; need a file in a folder that exists and is writable")
    if path and suffixes and path.suffix.lower() not in suffixes:
        raise SettingsError(f"{name}: got {path}, need a name that ends in {', '.join(suffixes)}")


@contextmanager
def writing(name: str, *paths: Path) -> Iterator[None]:
    """Turns a failure of the disk into an error that names the flag."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # a library's own complaint
            raise
        raise SettingsError(f"{name}: cannot write {' or '.join(map(str, paths))}: {error.strerror}") from None
