"""How a command reads its command line, the variables and the `--config` file, and how it prints its help.

The file's settings stand in for the variables that are unset, for as long as the command runs. So whatever reads a
variable sees them too, a child process included, and none of them counts as typed.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from typer.core import TyperCommand

from evenstep_service.config.config_file import read_config
from evenstep_service.config.flags import BOOLEANS, CHANGED_KEYS, NUMBER_LIST, split_numbers
from evenstep_service.config.options import WorldOptions
from evenstep_service.config.variables import changed_environment, misspelt_variables, port_links, variable_name
from evenstep_service.observability.logs import warn_before_logging
from evenstep_service.observability.terminal import one_line

_CONFIG_VARIABLE = variable_name("config")
# Clients send the token, and the demo's server obeys the limits. Not `record`: a demo must not evict real recordings.
_READ_WITHOUT_A_FLAG = {"token": str, "limits": str, "on_limit": str}


class Command(TyperCommand):
    """Also reads `--use_state True` and `--guidance-interval 960 1001`, as launch scripts for NVIDIA's server do."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        every_option = list(_options(ctx.find_root().command))
        warnings = list(misspelt_variables({option.envvar for option in every_option if option.envvar}))
        with ExitStack() as stack:
            stack.enter_context(changed_environment(dict.fromkeys(port_links())))
            known = {_key(option) for option in every_option} - {"config"}
            settings = self.settings_in_file(args, known)
            if (path := self._config_path(args)) is not None and os.path.isfile(path):  # a pipe can be read only once
                ctx.meta[CHANGED_KEYS] = partial(self._changed_keys, path, known, settings)
            own = {_key(option): option for option in _options(self)}
            ctx.default_map = {own[key].name: value for key, value in settings.items() if key in own}
            # Without EVENSTEP_CONFIG, a child server takes what this command took, and not the whole file.
            stack.enter_context(changed_environment(_as_variables(settings, own) | {_CONFIG_VARIABLE: None}))
            rest = super().parse_args(ctx, self.rewrite(args))
            ctx.with_resource(stack.pop_all())
        for warning in warnings:
            warn_before_logging(one_line(warning), ctx.params.get("log_format"))
        return rest

    def settings_in_file(self, args: list[str], known: set[str]) -> dict[str, Any]:
        """Those that this command takes. The other `known` keys belong to other commands."""
        given, path = self._given(args), self._config_path(args)
        types = get_type_hints(self.callback)
        if path is None or "config" not in types or "--help" in given:
            return {}
        kinds = {_key(option): _kind(option, types[option.name]) for option in _options(self)}
        settings = read_config(Path(path), _READ_WITHOUT_A_FLAG | kinds, known)
        if "--server" in given or "server" in settings:  # these describe that server, and `generate` refuses them
            for field in fields(WorldOptions):
                settings.pop(field.name, None)
        return settings

    def _given(self, args: list[str]) -> dict[str, str]:
        return {name: value for name, _, value in (word.partition("=") for word in Command.rewrite(self, args))}

    def _config_path(self, args: list[str]) -> str | None:
        path = self._given(args).get("--config", os.environ.get(_CONFIG_VARIABLE) or None)
        return path and os.path.expanduser(path)

    def _changed_keys(self, path: str, known: set[str], before: dict[str, Any]) -> list[str]:
        now = self.settings_in_file([f"--config={path}"], known)
        return sorted(key.replace("_", "-") for key in before | now if before.get(key) != now.get(key))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                untitled = "Options" if parameter.param_type_name == "option" else "Arguments"
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or untitled, []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def rewrite(self, args: list[str]) -> list[str]:
        """Makes each of the command's own flags one word, with its value."""
        flags: dict[str, Any] = {name: parameter for parameter in self.params for name in parameter.opts}
        rest, rewritten = list(args), []
        while rest:
            word = rest.pop(0)
            name, equals, value = word.partition("=")
            if name.startswith("--"):
                name = name.replace("_", "-")
                word = name + equals + value
            flag = flags.get(name)
            if flag is not None and flag.secondary_opts:
                if not equals and rest and rest[0].lower() in BOOLEANS:
                    value = rest.pop(0)
                if value.lower() in BOOLEANS:
                    word = name if BOOLEANS[value.lower()] else flag.secondary_opts[0]
            elif flag is not None and not flag.is_flag and (equals or rest):
                value = value if equals else rest.pop(0)
                while flag.metavar == NUMBER_LIST and rest and _is_numbers(rest[0]):
                    value += " " + rest.pop(0)
                word = f"{name}={value}"
            rewritten.append(word)
        return rewritten


def _options(command: Any) -> Iterator[Any]:
    """Those of a command, or of every command in a group."""
    if hasattr(command, "commands"):
        for each in command.commands.values():
            yield from _options(each)
    else:
        yield from (parameter for parameter in command.params if parameter.param_type_name == "option")


def _key(option: Any) -> str:
    return str(option.opts[0]).removeprefix("--").replace("-", "_")


def _kind(option: Any, annotation: Any) -> Any:
    if option.metavar == NUMBER_LIST:
        return tuple
    if get_origin(annotation) in (Union, UnionType):
        return next(member for member in get_args(annotation) if member is not NoneType)
    return annotation


def _as_variables(settings: dict[str, Any], own: dict[str, Any]) -> dict[str, str | None]:
    named = {variable_name(key): value for key, value in settings.items() if key not in own or own[key].envvar}
    return {name: value for name, value in named.items() if not os.environ.get(name)}


def _is_numbers(text: str) -> bool:
    try:
        return bool([float(word) for word in split_numbers(text)])
    except ValueError:
        return False
