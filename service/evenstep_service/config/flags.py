"""The flags that choose a policy, derived from `Cosmos3Settings` and `EngineOptions` so that each is defined once."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import typer

from evenstep_engines.options import EngineOptions
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.errors import SettingsError
from evenstep_policy.robots.choice import RobotFlags
from evenstep_service.config.config_file import DEMO as DEMO
from evenstep_service.config.source import PolicySource
from evenstep_service.config.variables import variable_name

NUMBER_LIST = "N ..."  # the metavar of a flag that takes several numbers
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_DEMO_WARNING = "WARNING: the demo policy is a toy for the bundled simulator. Never let it drive a real arm."
# The title in `--help` of each dataclass's flags. By name, because some of them belong to higher layers.
CHANGED_KEYS = "evenstep.changed_keys"  # in a command's `context.meta`
_HELP_TITLES = {
    "Listening": "Network",
    "Access": "Authentication and TLS",
    "ClientTls": "TLS, with --server",
    "ServingOptions": "Requests, action limits and recording",
    "HttpOptions": "NVIDIA's HTTP protocol",
    "LogOptions": "Logging",
    "Scaling": "Replicas",
    "WorldSizes": "World model",
    "WorldOptions": "World model",
    "RobotFlags": "Robot",
    "EngineOptions": "Engines",
    "Cosmos3Settings": "Policy settings",
}


class Preset(NamedTuple):
    settings: dict[str, Any]
    options: dict[str, Any]


PRESETS = {
    "two-step": Preset({"num_steps": 2}, {}),
    "fp8": Preset({}, {"precision": "fp8"}),
    "two-step-fp8": Preset({"num_steps": 2}, {"precision": "fp8"}),
    "fp8-mixed": Preset({}, {"precision": "fp8", "unrounded_steps": (0, 1)}),
    "fp8-attention": Preset({}, {"precision": "fp8", "fp8_attention": True}),
    "fp8-fast": Preset({}, {"precision": "fp8", "fast_accumulation": True}),
    "pruned": Preset({}, {"keep_tokens": 0.54}),
    "pruned-fp8": Preset({}, {"keep_tokens": 0.54, "precision": "fp8"}),
}


@dataclass(frozen=True)
class PolicyFlags:
    checkpoint: str | None
    revision: str | None
    settings: Mapping[str, Any]
    options: EngineOptions
    typed: tuple[str, ...]  # the names of those that came from the command line, not a variable or the file
    base: str | None = None
    changed_keys: Callable[[], list[str]] = list  # of the `--config` file, since it was read

    def source(self) -> PolicySource:
        if not self.checkpoint:
            raise SettingsError("no checkpoint given: pass --checkpoint with a folder, a Hub id or demo")
        if self.checkpoint == DEMO:
            from evenstep_sim import DEMO_CHECKPOINT

            if self.revision is not None:
                raise SettingsError("--revision: the demo checkpoint has none; leave it out")
            typer.echo(_DEMO_WARNING, err=True)
            return PolicySource(str(DEMO_CHECKPOINT), None, self.settings, self.options, self.base)
        return PolicySource(self.checkpoint, self.revision, self.settings, self.options, self.base)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(name: str, description: str, **more: Any) -> Any:
    """A flag that also reads EVENSTEP_<NAME>."""
    return typer.Option(help=description, envvar=variable_name(name), **more)


def parse_numbers(name: str, text: str, kind: type = float) -> tuple[Any, ...]:
    try:
        return tuple(kind(word) for word in split_numbers(text))
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        problem = f"got {text!r:.80}, need {wanted} separated by spaces or commas"
        raise SettingsError(f"{flag_name(name)}: {problem}") from None


def split_numbers(text: str) -> list[str]:
    return re.findall(r"[^\s,\[\]()]+", text)


def with_policy_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `policy: PolicyFlags`, and any other dataclass parameter, with a flag for each field."""
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "policy"]
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}

    def run(context: Any, checkpoint: str | None, revision: str | None, preset: str | None, **values: Any) -> None:
        del values["config"]  # `Command` has read it
        settings, options = _take(RobotFlags, values) | _take(Cosmos3Settings, values), _take(EngineOptions, values)
        names = ("checkpoint", "revision", "base_checkpoint", "preset", *options, *settings, *{"limits"} & {*values})
        typed = tuple(name for name in names if context.get_parameter_source(name).name == "COMMANDLINE")
        if preset is not None:
            if preset not in PRESETS:
                raise SettingsError(f"--preset: got {preset!r:.40}, need one of {', '.join(PRESETS)}")
            settings, options = PRESETS[preset].settings | settings, PRESETS[preset].options | options
        grouped = {name: owner(**_take(owner, values)) for name, owner in groups.items()}
        base, changed_keys = values.pop("base_checkpoint"), context.meta.get(CHANGED_KEYS, list)
        policy = PolicyFlags(checkpoint, revision, settings, EngineOptions(**options), typed, base, changed_keys)
        command(policy=policy, **grouped, **values)

    owners = (*groups.values(), RobotFlags, EngineOptions, Cosmos3Settings)
    parameters = [
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        _parameter("config", str, "A TOML file of flags. Flags beat variables, which beat the file.", metavar="FILE"),
        _parameter("checkpoint", str, "A checkpoint folder, a Hugging Face Hub id, or demo (simulator only).", "Model"),
        _parameter("revision", str, "The Hub branch, tag or commit.", "Model"),
        _parameter("base_checkpoint", str, "The folder or Hub id that an export or a LoRA was trained from.", "Model"),
        _parameter("preset", str, f"Faster, and changes the actions: {', '.join(PRESETS)}.", "Model"),
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own if parameter.name not in groups),
        *(_field_parameter(owner, field) for owner in owners for field in _flags_of(owner)),
    ]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, kind: Any, description: str, title: str | None = None, **more: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option(name, description, show_default=False, rich_help_panel=title, **more)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _field_parameter(owner: type, field: Field[Any]) -> inspect.Parameter:
    kind, _ = _field_type(owner, field.name)
    description, title = field.metadata["help"], _HELP_TITLES.get(owner.__name__)
    # A policy setting's default depends on the checkpoint, so showing the dataclass's would mislead.
    if owner is not Cosmos3Settings and field.default not in (MISSING, None):
        description += f" Default: {field.default}."
    if get_origin(kind) is tuple:
        return _parameter(field.name, str, description, title, metavar=NUMBER_LIST)
    return _parameter(field.name, str if get_origin(kind) is Literal else kind, description, title)


def _flags_of(owner: type) -> list[Field[Any]]:
    return [field for field in fields(owner) if "help" in field.metadata]


def _field_type(owner: type, name: str) -> tuple[Any, bool]:
    """The field's type, and whether it may also be None."""
    kind = get_type_hints(owner)[name]
    if get_origin(kind) in (Union, UnionType):
        return next(member for member in get_args(kind) if member is not NoneType), NoneType in get_args(kind)
    return kind, False


def _take(owner: type, values: dict[str, Any]) -> dict[str, Any]:
    """Removes the dataclass's fields from `values`, and returns those that the user set."""
    chosen: dict[str, Any] = {}
    for field in _flags_of(owner):
        if (value := values.pop(field.name)) is None:
            continue
        kind, optional = _field_type(owner, field.name)
        if get_origin(kind) is tuple:
            is_none = optional and value.strip().lower() == "none"
            value = None if is_none else parse_numbers(field.name, value, get_args(kind)[0])
        chosen[field.name] = value.expanduser() if isinstance(value, Path) else value
    return chosen
