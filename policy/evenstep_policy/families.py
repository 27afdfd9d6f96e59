"""The table of model families. Importing this does not import torch.

A family is two packages, whose modules are found by name:

- in the first, `settings` has `SETTINGS`, a `PolicySettings` that imports no torch, and `checkpoint` has `LAYOUTS`,
  `recognises(folder)` and `open_folder(opening)`, which gives a `Checkpoint`;
- in the second, `family` has `FAMILY`, a `Family` of the engines.
"""

from importlib import import_module
from types import ModuleType

# The first also takes a folder that none recognises, and says what that lacks.
FAMILIES = {
    "cosmos3": ("evenstep_policy.cosmos3", "evenstep_engines.cosmos3"),
}


def checkpoint_readers() -> list[ModuleType]:
    return [import_module(f"{package}.checkpoint") for package, _ in FAMILIES.values()]


def settings_classes() -> list[type]:
    return [import_module(f"{package}.settings").SETTINGS for package, _ in FAMILIES.values()]
