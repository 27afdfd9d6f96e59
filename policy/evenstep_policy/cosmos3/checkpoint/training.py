"""What a folder says about how it was trained, and what it leaves for a flag to settle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep_policy.cosmos3.checkpoint.recipes import settings_of_recipe
from evenstep_policy.cosmos3.settings import SETTING_NAMES, Cosmos3Settings
from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.json_files import misspelling_of, read_json, unknown_key
from evenstep_policy.robots.built_in import BUILT_IN, DROID_DOMAINS, is_droid
from evenstep_policy.robots.choice import StoredRobot, names_a_robot

_POLICY_KEYS = [*SETTING_NAMES, "action_normalization"]
_NOT_SAID = "nothing says that this fine-tune is for DROID; pass --robot droid, another name or a file"
_MARKS_OF_TRAINING = ("checkpoint_path", "config_file", "experiment")  # null or absent in the published policies


@dataclass(frozen=True)
class Training:
    is_fine_tune: bool = False  # so that the defaults of the published policies may be wrong for it
    other_robot: bool = False  # its recipe is for a robot that is not built in
    notes: list[str] = field(default_factory=list)  # warnings about its files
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
        served = f"DROID with {settings.prompt_format} captions" if is_droid(settings.robot) else settings.robot.name
        return [*self.notes, *(f"serving {served}, but {each}" for each in self._unsettled(settings, stored, flags))]

    def _unsettled(self, settings: Cosmos3Settings, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
        stated, robot, found = {*stored, *flags}, settings.robot, []
        if self.is_fine_tune and is_droid(robot):
            if "domain_name" not in stated and not names_a_robot(stored, flags):
                found.append(_NOT_SAID)
            if "prompt_format" not in stated:
                found.append("nothing says how training wrote captions; pass --prompt-format json or plain")
        if not is_droid(robot) and "action_normalization" not in flags:
            trained, used = stored.get("action_normalization"), robot.action_normalization.method
            if trained not in (None, used):
                fix = "pass --action-normalization to choose"
                found.append(f"training normalised actions by {trained!s:.40}, and the robot has {used}; {fix}")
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
    robot = recipe.pop("robot", "")
    if robot:
        recipe["robot"] = StoredRobot(robot, folder)
    stored = {**(known or {}), **recipe, **policy}
    if content.get("robot") is not None:
        stored["robot"] = StoredRobot(content["robot"], folder)
    is_fine_tune = is_fine_tune or any(content.get(key) for key in _MARKS_OF_TRAINING)
    return stored, Training(is_fine_tune, robot is None, notes)
