"""Finds the checkpoints in a training run's folder, and the step at which each was saved."""

import re
from contextlib import suppress
from pathlib import Path

from evenstep_policy.checkpoint.files import AVERAGED, LIVE
from evenstep_policy.errors import EvenstepError
from evenstep_policy.json_files import read_json

_STEP = re.compile(r"(?:iter_)?([0-9]{1,12})")  # LeRobot's and openpi's folders, and NVIDIA's


def checkpoints_in(run: Path) -> list[Path]:
    """Lists them with the latest first, or none if this is no run. `run` may also be its `checkpoints` folder."""
    saved = run / "checkpoints" if (run / "checkpoints").is_dir() else run
    steps = {step_of(each): each for each in saved.glob("*/") if _STEP.fullmatch(each.name)}
    if (last := saved / "last").is_dir() and (step_of(last) is not None or not steps):
        steps.setdefault(step_of(last), last)  # a link to one of the others, or a copy of it
    # NVIDIA's steps are served from their exports, which lie wherever their user put them.
    exports = {each.parent for depth in (1, 2, 3) for each in run.glob("*/" * depth + "export_manifest.json")}
    found = list({each.resolve(): each for each in sorted(exports, reverse=True)}.values())
    exported = set(map(step_of, found))
    for step, folder in steps.items():
        if step not in exported:
            found += [folder / name for name in (AVERAGED, LIVE) if (folder / name).is_dir()] or [folder]
    return sorted(found, key=lambda each: -(step_of(each) or 0))


def step_of(checkpoint: Path) -> int | None:
    folder = checkpoint.resolve()
    folder = folder.parent if folder.name in (LIVE, AVERAGED) else folder
    with suppress(EvenstepError, KeyError, TypeError, ValueError):
        return int(read_json(folder / "training_state/training_step.json")["step"])
    names = [folder.name, folder.parent.name if folder.parent.name.startswith("iter_") else ""]
    with suppress(EvenstepError, KeyError):  # an export notes what it was made from
        names += re.findall(r"iter_[0-9]+", str(read_json(folder / "checkpoint.json")["checkpoint_path"]))[-1:]
    return next((int(found[1]) for name in reversed(names) if (found := _STEP.fullmatch(name))), None)
