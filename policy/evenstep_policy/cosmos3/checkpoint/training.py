"""What a folder says about how it was trained, and what it leaves for a flag to settle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep_policy.cosmos3.checkpoint.recipes import settings_of_recipe
from evenstep_policy.cosmos3.settings import SETTING_NAMES, Cosmos3Settings
from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.json_files import misspelling_of, read_json, unknown_key
from evenstep_policy.robots.base import SAMPLING
from evenstep_policy.robots.built_in import BUILT_IN, DROID_DOMAINS, is_droid
from evenstep_policy.robots.choice import StoredRobot, is_for_another_domain, names_a_robot

_POLICY_KEYS = [*SETTING_NAMES, "action_normalization"]
_FIXED_BY_TRAINING = set(_POLICY_KEYS) - {*SAMPLING, "action_space", "robot"}
_NOT_SAID = "nothing says that this fine-tune is for DROID; pass --robot droid, another name or a file"
_MARKS_OF_TRAINING = ("checkpoint_path", "config_file", "experiment")  # null or absent in the published policies


@dataclass(frozen=True)
class Training:
    is_fine_tune: bool = False  # so that the defaults of the published policies may be wrong for it
    other_robot: bool = False  # its recipe is for a robot that is not built in
    notes: list[str] = field(default_factory=list)  # warnings about its files
    binding: frozenset[str] = frozenset()  # the stored settings that a robot's description must not replace
    http_only: bool = False  # its requests name their own domain, so what is unsettled stops nothing

    def require_settled(self, settings: Cosmos3Settings, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        problems = self.why_not_droid(settings, stored, flags)
        if not self.http_only:
            problems += self._unsettled(settings, stored, flags)
        if problems:
            raise SettingsError("; and ".join(dict.fromkeys(problems)))

    def why_not_droid(
        self, settings: Cosmos3Settings, stored: Mapping[str, Any], flags: Mapping[str, Any]
    ) -> list[str]:
        """What shows that a checkpoint which would be served as DROID was trained for something else."""
        if not is_droid(settings.robot) or self.http_only:
            return []
        found, domain = [], settings.domain_name
        if not names_a_robot(stored, flags):
            is_trained_on_another = str(stored.get("domain_name", DROID_DOMAINS[0])) not in DROID_DOMAINS
            if domain not in DROID_DOMAINS and (self.is_fine_tune or is_trained_on_another):
                fix = f"pass --robot {domain if domain in BUILT_IN else 'with a name or a file'}"
                found.append(f"the domain {domain} is not DROID's, and nothing describes its robot; {fix}")
            elif self.other_robot and "domain_name" not in flags:
                found.append(_NOT_SAID)
        if (trained := stored.get("action_normalization")) not in (None, "none"):
            fix = "pass --robot with a name or a file"
            found.append(f"training normalised actions by {trained!s:.40}, and DROID has none; {fix}")
        return found

    def warnings(self, settings: Cosmos3Settings, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
        found = [*self.notes]
        if is_droid(settings.robot):
            served = f"serving DROID with {settings.prompt_format} captions"
            found += [f"{served}, but {each}" for each in self._unsettled(settings, stored, flags)]
        elif is_for_another_domain(stored, domain := settings.domain_name):
            found.append(f"the checkpoint names the domain {stored['domain_name']}, and the robot {domain}")
        return found

    def _unsettled(self, settings: Cosmos3Settings, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
        if not is_droid(settings.robot):
            return self._replaced(settings, stored, flags)
        stated, found = {*stored, *flags}, []
        if self.is_fine_tune and "domain_name" not in stated and not names_a_robot(stored, flags):
            found.append(_NOT_SAID)
        if self.is_fine_tune and "prompt_format" not in stated:
            found.append("nothing says how training wrote captions; pass --prompt-format json or plain")
        return found

    def _replaced(self, settings: Cosmos3Settings, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
        """Lists what training fixed, and the robot's description has otherwise."""
        is_other = is_for_another_domain(stored, settings.domain_name)
        # A fine-tune's folder may still hold the checkpoint.json of the DROID policy that it started from.
        is_stale = str(stored.get("domain_name")) in DROID_DOMAINS and (is_other or "domain_name" in flags)
        names = {"action_normalization", *(() if is_stale else self.binding & _FIXED_BY_TRAINING)}
        used = vars(settings) | {"action_normalization": settings.robot.action_normalization.method}
        found = []
        for name in sorted(names.intersection(stored).difference(flags)):
            value, fix = stored[name], f"pass --{name.replace('_', '-')} to choose"
            if is_other if name == "domain_name" else value is not None and used[name] not in (value, str(value)):
                found.append(f"training had {name} {value!s:.40}, and the robot has {used[name]}; {fix}")
        return found


def read_training(
    folder: Path, is_fine_tune: bool = False, known: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], Training]:
    """The stored settings: `checkpoint.json`'s own beat its recipe's, which beat those `known` from other files."""
    path, repeated = folder / "checkpoint.json", list[str]()
    content = read_json(path, repeats=repeated.append) if path.exists() else {}
    if not isinstance(policy := content.get("policy") or {}, dict):
        raise CheckpointError(f"{path}: policy is {policy!r:.60}, need a JSON object")
    notes = [f"{path}: the key {key!r:.60} is there twice, and its last value counts" for key in repeated]
    for key in policy:
        if key not in _POLICY_KEYS:
            if meant := misspelling_of(key, _POLICY_KEYS):
                raise CheckpointError(f"{path}: policy: {key!r:.60} is no setting; did you mean {meant}?")
            notes.append(f"{path}: policy: {key!r:.60} is ignored: {unknown_key(key, _POLICY_KEYS)}")
    try:
        recipe = settings_of_recipe(folder, content)
    except CheckpointError as error:  # what it would have settled is then asked of the flags
        recipe, notes = {}, [*notes, str(error)]
    built_in, named = recipe.pop("robot", ""), policy.pop("robot", None)
    own = named if content.get("robot") is None else content["robot"]
    stored = {**(known or {}), **recipe, **policy}
    if own is not None or built_in:
        stored["robot"] = StoredRobot(built_in if own is None else own, folder)
    is_fine_tune = is_fine_tune or any(content.get(key) for key in _MARKS_OF_TRAINING)
    binding = frozenset(recipe | policy if own is None else policy)  # its own description beats its recipe
    return stored, Training(is_fine_tune, built_in is None, notes, binding)
