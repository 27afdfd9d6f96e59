"""Reads the folders that Cosmos3's trainers write."""

from pathlib import Path

from evenstep_policy.checkpoint import Checkpoint, files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.cosmos3.checkpoint.base import Cosmos3Checkpoint as Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.export import EXPORT_LAYOUT, open_export
from evenstep_policy.cosmos3.checkpoint.lerobot import open_lerobot
from evenstep_policy.cosmos3.checkpoint.published import PUBLISHED_LAYOUT, open_published
from evenstep_policy.errors import SettingsError
from evenstep_policy.json_files import read_json

LAYOUTS = (PUBLISHED_LAYOUT, files.LEROBOT, EXPORT_LAYOUT)
_READERS = (open_published, open_lerobot, open_export)


def recognises(folder: Path) -> bool:
    layout = files.layout_of(has := files.within(folder))
    if layout is files.LEROBOT and has("config.json"):
        return str(read_json(folder / "config.json").get("type")).startswith("cosmos3")
    return layout in LAYOUTS and layout.matches(has)


def open_folder(opening: Opening) -> Cosmos3Checkpoint:
    layout = files.layout_of(files.within(opening.folder))
    return _READERS[LAYOUTS.index(layout) if layout in LAYOUTS else 0](opening)


def as_cosmos3(checkpoint: Checkpoint, feature: str) -> Cosmos3Checkpoint:
    """Refuses a checkpoint of another family for a `feature` that only Cosmos3 has."""
    if not isinstance(checkpoint, Cosmos3Checkpoint):
        raise SettingsError(f"{feature} needs a Cosmos3 checkpoint, and this one is {checkpoint.model_name}")
    return checkpoint
