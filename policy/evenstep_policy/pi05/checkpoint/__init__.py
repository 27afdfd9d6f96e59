"""Reads the folders that π0.5's trainers write. Each trainer has a reader that gives a `Pi05Checkpoint`."""

from pathlib import Path

from evenstep_policy.checkpoint import files
from evenstep_policy.checkpoint.base import Opening
from evenstep_policy.pi05.checkpoint.base import Pi05Checkpoint as Pi05Checkpoint
from evenstep_policy.pi05.checkpoint.lerobot import open_lerobot, policy_type
from evenstep_policy.pi05.checkpoint.openpi import LAYOUT, is_openpi, open_openpi

LAYOUTS = (files.LEROBOT, LAYOUT)


def recognises(folder: Path) -> bool:
    """Takes π0 and its other relatives too, so as to refuse them by name."""
    return policy_type(folder).startswith("pi0") or is_openpi(folder)


def open_folder(opening: Opening) -> Pi05Checkpoint:
    return open_openpi(opening) if is_openpi(opening.folder) else open_lerobot(opening)
