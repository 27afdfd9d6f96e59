"""Lists the files that a user means by naming a folder."""

import os
from pathlib import Path

from evenstep_policy.errors import SettingsError


def visible_files(root: Path, *suffixes: str) -> list[Path]:
    """Sorted, from the folder and its subfolders, hidden ones aside."""

    def refuse(error: OSError) -> None:
        raise SettingsError(f"cannot list {error.filename}: {error.strerror}; need a folder")

    files, seen = list[Path](), set[str]()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may form a loop
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        files += [Path(folder, name) for name in filter(_is_visible, names) if name.lower().endswith(suffixes)]
    return sorted(files)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
