"""Which robot a policy drives, from the flags and the checkpoint. No torch is imported."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.json_files import read_json
from evenstep_policy.robots.base import RobotSpec
from evenstep_policy.robots.built_in import BUILT_IN, DROID
from evenstep_policy.robots.description import parse_robot
from evenstep_policy.robots.domains import domain_id
from evenstep_policy.robots.normalization import METHODS, read_statistics_file
from evenstep_policy.robots.overlay import IMPLIED, SETTING_OF, Flat, flattened, lay_over, nested, refuse_contradictions
from evenstep_policy.values import setting

_REQUIRED = ("domain", "cameras", "columns", "actions")  # of a whole description
_AMENDMENTS = {
    "action_normalization": "actions.normalization",
    "action_stats_path": "actions.statistics",
    "absolute_actions": "actions.absolute",
}


@dataclass(frozen=True)
class RobotFlags:
    """They travel with the settings. Those after the first amend the robot's description."""

    robot: str | None = setting(
        None, f"A JSON file that adds to the checkpoint's description; if it has none, also {', '.join(BUILT_IN)}."
    )
    action_stats_path: Path | None = setting(None, "The JSON file of the training data's action statistics.")
    action_normalization: str | None = setting(None, f"How training normalised actions: {', '.join(METHODS)}.")
    raw_action_dim: int | None = setting(None, "Values in one action. Default: as many as the statistics have.")
    absolute_actions: bool | None = setting(None, "Whether actions are targets, if the checkpoint does not say.")


class StoredRobot(NamedTuple):
    """A checkpoint's `robot`: a built-in name, a file's name or a description. Flags may still complete it."""

    content: Any
    folder: Path  # to which the names of files are relative


ROBOT_FLAGS = tuple(each.name for each in fields(RobotFlags))


class _Source(NamedTuple):
    origin: str  # for errors
    content: Flat
    folder: Path
    built_in: str | None = None

    @property
    def stands_alone(self) -> bool:
        """A file that calls itself droid is laid over DROID, so that what `evenstep info` prints stays DROID."""
        parts = {path.partition(".")[0] for path in self.content}
        return parts >= set(_REQUIRED) and self.content.get("name") != "droid"


def choose_robot(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> RobotSpec | None:
    """Gives the robot that the checkpoint or the flags describe, or None where that is the built-in DROID.

    `robot` is a name, a file or a description, which must agree with the checkpoint; or a `RobotSpec`, taken as it is.
    """
    if isinstance(spec := overrides.get("robot"), RobotSpec):
        return spec
    whole, overlay = _sources(stored, overrides)
    if whole is None:
        _refuse_amendments(overrides)
        return None
    is_own = stored.get("robot") is not None
    with _blaming(whole.origin):
        content = _completed(whole, is_own, stored, overrides)
    layers = [overlay] if overlay else []
    layers += [_Source(f"--{flag.replace('_', '-')}", each, Path()) for flag, each in _amendments(overrides).items()]
    for layer in layers:
        with _blaming(layer.origin):
            whose, flags = "the checkpoint" if is_own else whole.origin, overrides if layer is overlay else ()
            content = lay_over(content, _with_statistics(layer.content, layer.folder), whose, flags)
    with _blaming(origin := (overlay or whole).origin):
        spec = parse_robot(nested(content), Path(), whole.built_in or "custom")
    if overrides.get("raw_action_dim") not in (None, spec.width):
        need = f"{origin} has {spec.width} columns; describe yours in a JSON file"
        raise SettingsError(f"--raw-action-dim: got {overrides['raw_action_dim']}, but {need}")
    return spec


def laid_over_droid(droid: Mapping[str, Any], stored: Mapping[str, Any], flags: Mapping[str, Any]) -> RobotSpec | None:
    """Where `choose_robot` gave None: DROID's description with the file of `--robot` over it, if there is a file."""
    if (overlay := _sources(stored, flags)[1]) is None:
        return None
    other = f" (a whole description of another robot has {', '.join(_REQUIRED)}, and another name)"
    with _blaming(overlay.origin, other if stored.get("robot") is None else ""):
        given = _with_statistics(overlay.content, overlay.folder)
        return parse_robot(nested(lay_over(flattened(droid), given, "DROID", flags)), Path())


def names_a_robot(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """Whether anything says which robot this is. A file of limits alone does not."""
    if stored.get("robot") is not None or isinstance(overrides.get("robot"), RobotSpec):
        return True
    given = _read("--robot", overrides.get("robot"))
    return given is not None and (given.stands_alone or given.content.get("name") == "droid")


def with_files_inline(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags with the content of `--robot` and of the statistics in place of their files' names."""
    inline = dict(flags)
    if (given := _read("--robot", flags.get("robot"))) and not given.built_in:
        with _blaming(given.origin):
            inline["robot"] = nested(_with_statistics(given.content, given.folder))
    if statistics := _amendments(flags).get("action_stats_path"):
        with _blaming("--action-stats-path"):
            inline["action_stats_path"] = _with_statistics(statistics, Path())["actions.statistics"]
    return inline


def is_for_another_domain(stored: Mapping[str, Any], domain: str) -> bool:
    return "domain_name" in stored and domain_id(str(stored["domain_name"])) != domain_id(domain)


def _sources(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[_Source | None, _Source | None]:
    """The whole description, which is None for DROID, and the overlay."""
    whole, overlay = _read("the checkpoint's robot", stored.get("robot")), _read("--robot", overrides.get("robot"))
    if overlay and (overlay.stands_alone if whole is None else whole.built_in and overlay.built_in == whole.built_in):
        whole, overlay = overlay, None
    return None if whole and whole.built_in == "droid" else whole, overlay


def _completed(whole: _Source, is_own: bool, stored: Mapping[str, Any], flags: Mapping[str, Any]) -> Flat:
    """The description with what the checkpoint's settings say of training, and with its statistics read."""
    content = whole.content
    # A fine-tune's folder may still hold the checkpoint.json of the DROID policy that it started from.
    is_stale = is_for_another_domain(stored, str(content.get("domain", 0)))
    is_stale &= not is_for_another_domain(stored, DROID.domain)
    names = ["action_normalization"] if is_stale else SETTING_OF.values()
    trained = {path: stored[name] for path, name in SETTING_OF.items() if name in names and name in stored}
    trained = {path: value for path, value in trained.items() if not path.startswith("cameras.")}
    inherited = {path: value for path, value in trained.items() if path not in ("domain", "state.rows")}
    # A checkpoint knows better than a built-in robot how it was trained.
    content = content | inherited if whole.built_in else inherited | content
    if not is_own:
        refuse_contradictions(trained, IMPLIED | content, "the checkpoint", flags)
    if whole.built_in or not is_own:  # the user's own word on units, which a flag may replace
        if flags.get("action_normalization") == "none":
            content.pop("actions.statistics", None)
        amendments = _amendments(flags)
        content |= amendments.get("action_normalization", {}) | amendments.get("action_stats_path", {})
    return _with_statistics(content, whole.folder)


def _amendments(flags: Mapping[str, Any]) -> dict[str, Flat]:
    """For each flag that is set, the key that it states."""
    given = {flag: flags[flag] for flag in _AMENDMENTS if flags.get(flag) is not None}
    if isinstance(path := given.get("action_stats_path"), str | Path):
        given["action_stats_path"] = str(Path(path).expanduser().absolute())
    return {flag: {_AMENDMENTS[flag]: value} for flag, value in given.items()}


def _with_statistics(content: Flat, folder: Path) -> Flat:
    files = {path: name for path, name in content.items() if path.endswith(".statistics") and isinstance(name, str)}
    return content | {path: read_statistics_file(name, folder) for path, name in files.items()}


@contextmanager
def _blaming(origin: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except (InvalidInput, CheckpointError) as error:
        raise SettingsError(f"{origin}: {error}{hint}") from None


def _refuse_amendments(flags: Mapping[str, Any]) -> None:
    """DROID's units are fixed, and a user who names others must not get its answers."""
    for name in ROBOT_FLAGS[1:]:
        if flags.get(name) not in (None, "none"):
            need = "name the robot with --robot, or serve NVIDIA's HTTP protocol with --http-port"
            raise SettingsError(f"--{name.replace('_', '-')} does not apply to DROID; {need}")


def _read(origin: str, source: Any) -> _Source | None:
    source, folder = source if isinstance(source, StoredRobot) else (source, Path())
    if source is None:
        return None
    with _blaming(origin):
        if not isinstance(source, str | Path):
            return _Source(origin, flattened(source), folder)
        if (name := str(source).strip().lower()) in BUILT_IN:
            return _Source(f"{origin} {source}", flattened(BUILT_IN[name]), Path(), name)
        if not (path := folder / Path(source).expanduser()).is_file():
            raise CheckpointError(f"got {str(source)!r:.200}, need {', '.join(BUILT_IN)} or a JSON file")
        return _Source(f"{origin} {source}", flattened(read_json(path, repeats=_refuse_repeat)), path.parent)


def _refuse_repeat(key: str) -> None:
    raise CheckpointError(f"the key {key!r:.60} is there twice")
