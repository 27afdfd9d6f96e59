"""The table of model families. Importing this does not import torch.

A family is two packages, whose modules are found by name:

- in the policy's, `settings` imports no torch and has `SETTINGS`, a subclass of `PolicySettings`, and `checkpoint` has
  `LAYOUTS`, `recognises(folder)` and `open_folder(opening)`, which gives a `Checkpoint`;
- in the engines', `family` has `FAMILY`, a subclass of `Family`.

docs/architecture.md#a-model-family has the steps to add one.
"""

from importlib import import_module
from types import ModuleType

# Name: (policy package, engines package).
# The first family also takes a folder that none recognises, and says what that lacks.
FAMILIES = {
    "cosmos3": ("evenstep_policy.cosmos3", "evenstep_engines.cosmos3"),
    "pi05": ("evenstep_policy.pi05", "evenstep_engines.pi05"),
}


def checkpoint_readers() -> list[ModuleType]:
    return [import_module(f"{package}.checkpoint") for package, _ in FAMILIES.values()]


def settings_classes() -> list[type]:
    return [import_module(f"{package}.settings").SETTINGS for package, _ in FAMILIES.values()]
