"""How a command reads its command line, the variables and the `--config` file, and how it prints its help.

The file's settings become the flags' defaults. So variables beat them, and none of them counts as typed.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from typer.core import TyperCommand

from evenstep_policy.errors import SettingsError
from evenstep_service.config.config_file import POLICIES, read_config
from evenstep_service.config.flags import CHANGED_KEYS, NUMBER_LIST, TABLE_KINDS, TABLES, kind_of, parse_numbers
from evenstep_service.config.options import WorldOptions
from evenstep_service.config.variables import is_port_link, misspelt_variables, variable_name
from evenstep_service.observability.logs import warn_before_logging
from evenstep_service.observability.terminal import one_line

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
HELP_ALL = "--help-all"  # also its key in a command's `context.meta`


class Command(TyperCommand):
    """Also reads `--use_state True` and `--guidance-interval 960 1001`, as launch scripts for NVIDIA's server do."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = values_by_flag(words := self._one_word_each(args))
        if "--help" in given or HELP_ALL in given:
            ctx.meta[HELP_ALL] = HELP_ALL in given
            return super().parse_args(ctx, ["--help"])
        every_option, own = list(_options(ctx.find_root().command)), {_key(each): each for each in _options(self)}
        warnings = list(misspelt_variables({option.envvar for option in every_option if option.envvar}))
        name, settings = given.get("--config", os.environ.get(variable_name("config")) or None), {}
        if name is not None and "config" in own:
            path, known = (
                Path(os.path.expanduser(name)),
                {_key(option) for option in every_option} - {"config", "policy"},
            )
            settings = self.settings_in_file(path, known)
            if os.path.isfile(path):  # a pipe can be read only once
                ctx.meta[CHANGED_KEYS] = partial(self._changed_keys, path, known, settings)
        if "--server" in given or "server" in settings:  # these describe that server, and `generate` refuses them
            for field in fields(WorldOptions):
                settings.pop(field.name, None)
        ctx.meta[TABLES] = settings.get(POLICIES, {})
        ctx.default_map = {own[key].name: value for key, value in settings.items() if key != POLICIES}
        rest = super().parse_args(ctx, self.rewrite(words, settings))
        for warning in warnings:
            warn_before_logging(one_line(warning), ctx.params.get("log_format"))
        return rest

    def get_params(self, ctx: Any) -> list[Any]:
        return [_copy(each, envvar=None) if is_port_link(each.envvar) else each for each in super().get_params(ctx)]

    def settings_in_file(self, path: Path, known: set[str]) -> dict[str, Any]:
        """Reads those that this command takes. The other `known` keys belong to other commands."""
        hints = get_type_hints(self.callback)
        hints |= {each.name: tuple for each in _options(self) if each.metavar == NUMBER_LIST}
        kinds = {_key(each): kind_of(hints[each.name]) for each in _options(self)}
        return read_config(path, kinds, known, TABLE_KINDS)

    def rewrite(self, words: list[str], settings: Mapping[str, Any]) -> list[str]:
        """Lets a subclass change the command line before it is parsed. `settings` are the file's."""
        return words

    def get_short_help_str(self, limit: int = 0) -> str:
        """Returns the whole first sentence, which the list of commands would otherwise cut off."""
        return (self.help or "").replace("\n", " ").split(". ")[0].removesuffix(".") + "."

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.params:
            title = "Options" if parameter.param_type_name == "option" else "Arguments"
            if ctx.meta.get(HELP_ALL):
                title, parameter = getattr(parameter, "rich_help_panel", None) or title, _copy(parameter, hidden=False)
            else:
                parameter = _copy(parameter, show_envvar=False)
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        sections["Options"] += [("--help", "Show the usual flags."), (HELP_ALL, "Show every flag, with its variable.")]
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)

    def _changed_keys(self, path: Path, known: set[str], before: dict[str, Any]) -> list[str]:
        now = self.settings_in_file(path, known)
        return sorted(key.replace("_", "-") for key in before | now if before.get(key) != now.get(key))

    def _one_word_each(self, args: list[str]) -> list[str]:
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


def values_by_flag(words: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def _options(command: Any) -> Iterator[Any]:
    """Those of a command, or of every command in a group."""
    for each in getattr(command, "commands", {}).values():
        yield from _options(each)
    yield from (each for each in command.params if each.param_type_name == "option" and not each.is_eager)


def _key(option: Any) -> str:
    return str(option.opts[0]).removeprefix("--").replace("-", "_")


def _copy(parameter: Any, **changes: Any) -> Any:
    vars(changed := copy(parameter)).update(changes)
    return changed


def _is_numbers(text: str) -> bool:
    with suppress(SettingsError):
        return bool(parse_numbers("", text))
    return False
