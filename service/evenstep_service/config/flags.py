"""Derives a command's flags from dataclasses, so that each is defined once, and from them the policy to run."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import typer

from evenstep_client.protocol.messages import DEFAULT_NAME
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import SettingsError
from evenstep_policy.families import settings_classes
from evenstep_policy.robots.choice import RobotFlags
from evenstep_policy.values import setting
from evenstep_service.config.config_file import DEMO as DEMO
from evenstep_service.config.names import NamedPolicies, Names, read_names
from evenstep_service.config.source import PolicySet, PolicySource, about
from evenstep_service.config.variables import variable_name

NUMBER_LIST = "N ..."  # the metavar of a flag that takes several numbers
CHANGED_KEYS, TABLES = "evenstep.changed_keys", "evenstep.tables"  # in a command's `context.meta`
_DEMO_WARNING = "WARNING: the demo policy is a toy for the bundled simulator. Never let it drive a real arm."
# The title in `--help-all` of a dataclass's flags, if that is not its name. Some of these belong to higher layers.
_TITLES = {
    "Names": "Several policies",
    "Listening": "Network",
    "Access": "Authentication and TLS",
    "Credentials": "Token and TLS, with --server",
    "Management": "Admin token and TLS",
    "ServingOptions": "Requests, action limits and recording",
    "HttpOptions": "NVIDIA's HTTP protocol",
    "LogOptions": "Logging",
    "Scaling": "Replicas",
    "WorldSizes": "World model",
    "WorldOptions": "World model",
    "RobotFlags": "Robot",
    "EngineOptions": "Engines",
    **{each.__name__: "Policy settings, which beat the checkpoint's own" for each in settings_classes()},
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
class Model:
    checkpoint: str | None = setting(None, "A checkpoint folder, a Hugging Face Hub id, or demo (simulator only).")
    revision: str | None = setting(None, "The Hub branch, tag or commit. Default: the main branch.")
    base_checkpoint: str | None = setting(
        None, "The folder or Hub id that an export or a LoRA was trained from. Default: the one that it names."
    )
    preset: str | None = setting(None, f"Faster, and changes the actions: {', '.join(PRESETS)}. Other flags beat it.")


@dataclass(frozen=True)
class Configuration:
    """`Command` reads it, before the other flags are parsed."""

    config: Path | None = setting(None, "A TOML file of flags. Flags beat EVENSTEP_* variables, which beat the file.")


@dataclass(frozen=True)
class PolicyFlags:
    """Those of the one policy that a command would run, and in `names` the keys of all."""

    checkpoint: str | None
    revision: str | None
    settings: Mapping[str, Any]
    options: EngineOptions
    typed: tuple[str, ...]  # the names of those that came from the command line, not a variable or the file
    base: str | None = None
    changed_keys: Callable[[], list[str]] = list  # of the `--config` file, since it was read
    limits: str | None = None
    on_limit: str | None = None
    names: NamedPolicies = NamedPolicies()

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], typed: tuple[str, ...] = ()) -> "PolicyFlags":
        """Takes the keys of `POLICY_KINDS` from a command's values, or from a table that `read_table` has read."""
        model, options = Model(**_chosen(keys, Model)), _chosen(keys, EngineOptions)
        settings = _chosen(keys, RobotFlags, *settings_classes())
        if (preset := model.preset) is not None:
            if preset not in PRESETS:
                raise SettingsError(f"--preset: got {preset!r:.40}, need one of {', '.join(PRESETS)}")
            settings, options = PRESETS[preset].settings | settings, PRESETS[preset].options | options
        flags = cls(model.checkpoint, model.revision, settings, EngineOptions(**options), typed, model.base_checkpoint)
        return replace(flags, limits=keys.get("limits"), on_limit=keys.get("on_limit"))

    def source(self) -> PolicySource:
        if not self.checkpoint and self.names.keys:
            if (name := self.names.chosen) in self.names.keys:
                need = f"pass --policy {name}=CHECKPOINT, or give one under [policies.{name}] in --config"
                raise SettingsError(f"policy {name} has no checkpoint; {need}")
            raise SettingsError(f"this command runs one policy; pass --policy with one of {', '.join(self.names.keys)}")
        if not self.checkpoint:
            raise SettingsError("no checkpoint given: pass --checkpoint with a folder, a Hub id or demo")
        if (checkpoint := self.checkpoint) == DEMO:
            from evenstep_sim import DEMO_CHECKPOINT

            if self.revision is not None:
                raise SettingsError("--revision: the demo checkpoint has none; leave it out")
            typer.echo(_DEMO_WARNING, err=True)
            checkpoint = str(DEMO_CHECKPOINT)
        return self._source_of(checkpoint)

    def policies(self) -> PolicySet:
        """Returns every policy, for a command that runs several."""
        names, sources, unserved = self.names, {}, {}
        if not names.keys:
            return PolicySet.of(self.source())
        if names.default not in (None, *names.keys):
            raise SettingsError(f"--default-policy: got {names.default!r:.80}, need one of {', '.join(names.keys)}")
        for name, keys in names.keys.items():
            with about(name):
                flags = self.from_keys(keys)
            if name in names.served:
                sources[name] = replace(flags, names=replace(names, asked={name: ""})).source()
            else:
                unserved[name] = flags._source_of("")
        default = names.default if names.default in sources else None
        return PolicySet(sources, default, self.from_keys(names.common)._source_of(""), unserved)

    def name_on_server(self) -> str | None:
        """Returns the policy to ask `--server` for. A variable's checkpoints are meant for `serve`."""
        bare = [name for name, checkpoint in self.names.asked.items() if not checkpoint]
        if len(bare) > 1 or ("policy" in self.typed and len(bare) < len(self.names.asked)):
            raise SettingsError("--policy: with --server, need the name of one of its policies, and no checkpoint")
        return bare[0] if bare else None

    def _source_of(self, checkpoint: str) -> PolicySource:
        limits = self.limits, self.on_limit
        return PolicySource(checkpoint, self.revision, self.settings, self.options, self.base, *limits)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag(description: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=description, **more)


def option(name: str, description: str, **more: Any) -> Any:
    """Declares a flag that also reads EVENSTEP_<NAME>."""
    return flag(description, envvar=variable_name(name), **more)


def parse_numbers(name: str, text: str, kind: type = float) -> tuple[Any, ...]:
    try:
        return tuple(kind(word) for word in re.findall(r"[^\s,\[\]()]+", text))
    except ValueError:
        need = f"{'whole numbers' if kind is int else 'numbers'} separated by spaces or commas"
        raise SettingsError(f"{flag_name(name)}: got {text!r:.80}, need {need}") from None


def kind_of(hint: Any) -> Any:
    """Returns the type that a flag takes for this annotation: never None, and text for a choice."""
    if get_origin(hint) in (Union, UnionType):
        hint = next(member for member in get_args(hint) if member is not NoneType)
    return str if get_origin(hint) is Literal else hint


def with_flags(usual: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replaces each dataclass among a command's parameters with a flag for each of its `setting` fields.

    `policy: PolicyFlags` stands for `--config` and all that choose a policy. `--help` shows the command's other
    parameters, the token, TLS, and the flags that `usual` names. The rest are for `--help-all`.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        declared = dict(inspect.signature(command).parameters)
        has_policy = declared.pop("policy", None) is not None
        groups: dict[str, Any] = {name: each.annotation for name, each in declared.items()}
        groups = {name: owner for name, owner in groups.items() if is_dataclass(owner)}
        own = {name: each.replace(kind=each.KEYWORD_ONLY) for name, each in declared.items() if name not in groups}

        def run(context: Any, **values: Any) -> Any:
            values = {name: _expanded(value) for name, value in values.items()}
            arguments = {name: values[name] for name in own}
            if has_policy:
                arguments["policy"] = _policy_flags(context, values)
            return command(**arguments, **{name: owner(**_chosen(values, owner)) for name, owner in groups.items()})

        owners = (
            (Model, Names, Configuration, *groups.values(), *_POLICY_GROUPS) if has_policy else tuple(groups.values())
        )
        shown = ("--token", "--tls-ca", "--tls-cert", "--tls-key", *usual.split())
        derived = [_parameter(name, each, flag_name(name) in shown) for name, each in _flags(*owners).items()]
        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        parameters = [context, *own.values(), *derived]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _policy_flags(context: Any, values: Mapping[str, Any]) -> PolicyFlags:
    origins = {key: context.get_parameter_source(key).name for key in (*TABLE_KINDS, *_flags(Names)) if key in values}
    typed = tuple(key for key, origin in origins.items() if origin == "COMMANDLINE")
    stated = [key for key, origin in origins.items() if origin in ("COMMANDLINE", "ENVIRONMENT")]
    keys, tables = {key: values[key] for key in origins}, context.meta.get(TABLES, {})
    names = read_names(Names(**_chosen(values, Names)), keys, tables, typed, stated)
    with about(names.chosen or DEFAULT_NAME):
        flags = PolicyFlags.from_keys(names.keys.get(names.chosen or "", names.common), typed)
    return replace(flags, changed_keys=context.meta.get(CHANGED_KEYS, list), names=names)


class _Flag(NamedTuple):
    owner: type
    hint: Any
    description: str


def _flags(*owners: type) -> dict[str, _Flag]:
    """Lists the `setting` fields of these dataclasses. Where two families share a name, the first describes it."""
    found: dict[str, _Flag] = {}
    for owner in owners:
        hints = get_type_hints(owner)
        for field in (each for each in fields(owner) if "help" in each.metadata):
            description, default = field.metadata["help"], field.default
            # A policy setting's default depends on the checkpoint, so showing the dataclass's would mislead.
            if default and owner not in settings_classes():
                description += f" Default: {'on' if default is True else default}."
            found.setdefault(field.name, _Flag(owner, hints[field.name], description))
    return found


def _parameter(name: str, field: _Flag, is_usual: bool) -> inspect.Parameter:
    kind, group = kind_of(field.hint), field.owner.__name__
    more: dict[str, Any] = {"hidden": not is_usual, "rich_help_panel": _TITLES.get(group, group)}
    if getattr(field.owner, "reads_variables", True):
        more["envvar"] = variable_name(name)
    if get_origin(kind) is tuple:
        kind, more["metavar"] = str, NUMBER_LIST
    annotation: Any = Annotated[kind | None, flag(field.description, **more)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _chosen(values: Mapping[str, Any], *owners: type) -> dict[str, Any]:
    """Returns the fields of these dataclasses that `values` sets, with lists of numbers parsed."""
    chosen: dict[str, Any] = {}
    for name, field in _flags(*owners).items():
        if (value := values.get(name)) is None:
            continue
        if get_origin(kind := kind_of(field.hint)) is tuple:
            is_none = kind != field.hint and value.strip().lower() == "none"
            value = None if is_none else parse_numbers(name, value, get_args(kind)[0])
        chosen[name] = value
    return chosen


def _expanded(value: Any) -> Any:
    """A shell leaves the ~ in `--flag=~/file` and in variables."""
    if isinstance(value, list):
        return [_expanded(each) for each in value]
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value


_POLICY_GROUPS = (RobotFlags, EngineOptions, *settings_classes())
POLICY_KINDS = {name: kind_of(field.hint) for name, field in _flags(Model, *_POLICY_GROUPS).items()}
TABLE_KINDS = POLICY_KINDS | {"limits": str, "on_limit": str}  # the keys of a [policies.NAME] table
