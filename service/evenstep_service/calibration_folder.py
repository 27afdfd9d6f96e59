"""Reads the folder of observations that `--calibration` names."""

import os
from dataclasses import fields
from pathlib import Path

from evenstep_client._images import decode_image
from evenstep_client._observation import request_from_dict
from evenstep_client._wire import IMAGE_KEYS, InputError
from evenstep_engines.options import CalibrationSample
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.observation import Observation
from evenstep_service.observation_file import read_observation


def read_calibration(path: Path) -> list[Observation]:
    """Every JSON file in the folder and its subfolders, hidden ones aside."""
    files = sorted(_json_files(path))
    if not files:
        raise SettingsError(f"calibration: {path} holds no .json file; need observations as `evenstep infer` reads")
    return [_read(file) for file in files]


def _json_files(root: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise SettingsError(f"calibration: cannot list {error.filename}: {error.strerror}; need a folder")

    files, seen = list[Path](), set[str]()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may form a loop
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        files += [Path(folder, name) for name in filter(_is_visible, names) if name.lower().endswith(".json")]
    return files


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _read(file: Path) -> Observation:
    try:
        request = request_from_dict(read_observation(file))
        values = {part.name: getattr(request, part.name) for part in fields(Observation)}
        for name, key in IMAGE_KEYS.items():
            if isinstance(values[name], bytes):
                values[name] = decode_image(key, values[name])
    except (InputError, InvalidInput) as error:
        problem = str(error).removeprefix(f"{file}: ")
        raise SettingsError(f"calibration: {file}: {problem}") from None
    return CalibrationSample(**values, origin=str(file))
