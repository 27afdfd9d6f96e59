"""Policies by name: which ones `--policy` and the `[policies.NAME]` tables define, and the keys of each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from evenstep_client.protocol.messages import DEFAULT_NAME, InputError, read_policy_name
from evenstep_policy.errors import SettingsError
from evenstep_policy.values import setting

Keys = dict[str, Any]  # flags' values, by their names with underscores

_OF_CHECKPOINT = ("checkpoint", "revision", "base_checkpoint")


@dataclass(frozen=True)
class Names:
    policy: list[str] | None = setting(
        None, "NAME=CHECKPOINT, once for each of several; or the NAME of one in --config or on a server."
    )
    default_policy: str | None = setting(
        None, "Answers requests that name no policy. Default: that of --checkpoint, or the only one."
    )


@dataclass(frozen=True)
class NamedPolicies:
    keys: Mapping[str, Keys] = field(default_factory=dict)  # by name
    common: Keys = field(default_factory=dict)  # those of a policy without a table
    asked: Mapping[str, str] = field(default_factory=dict)  # by flags: each name's checkpoint, or "" for a bare name
    default: str | None = None

    @property
    def chosen(self) -> str | None:
        """Names the policy for a command that runs only one, unless that would be a guess."""
        names = self.asked or ([self.default] if self.default else self.keys)
        return next(iter(names)) if len(names) == 1 else None

    @property
    def served(self) -> list[str]:
        """Names those for a command that runs several. A bare name leaves out all that were not asked for."""
        return list(self.keys if all(self.asked.values()) else self.asked)


def checked_name(where: str, name: str) -> str:
    try:
        read_policy_name(name)
    except InputError as error:
        raise SettingsError(f"{where}: {error.problem}") from None
    return name


def read_names(
    names: Names, values: Keys, tables: Mapping[str, Keys], typed: Collection[str], stated: Collection[str]
) -> NamedPolicies:
    """Lays each table over `values`, but under those that are `stated` by a flag or a variable."""
    asked = {DEFAULT_NAME: values["checkpoint"]} if "checkpoint" in typed else {}
    for text in names.policy or ():
        name, equals, checkpoint = text.partition("=")
        if checked_name("--policy NAME=CHECKPOINT", name) in asked or (equals and not checkpoint):
            raise SettingsError(f"--policy: got {text!r:.80}, need NAME=CHECKPOINT or NAME, with each name once")
        asked[name] = checkpoint
    unnamed = [DEFAULT_NAME] if values["checkpoint"] else []
    common, keys = {key: value for key, value in values.items() if not (unnamed and key in _OF_CHECKPOINT)}, {}
    for name in (*unnamed, *tables, *asked):
        shared = values if name == DEFAULT_NAME else common
        keys[name] = shared | tables.get(name, {}) | {key: shared[key] for key in stated if key in shared}
        keys[name] |= {"checkpoint": asked[name]} if asked.get(name) else {}
    return NamedPolicies(keys, common, asked, names.default_policy or (DEFAULT_NAME if DEFAULT_NAME in keys else None))
