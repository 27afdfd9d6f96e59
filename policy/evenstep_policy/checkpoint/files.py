"""Which layout a folder has, and which of its files a policy needs."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from evenstep_policy.checkpoint.weights import shard_names
from evenstep_policy.errors import CheckpointError
from evenstep_policy.families import checkpoint_readers
from evenstep_policy.json_files import read_json

Has = Callable[[str], bool]  # whether a folder has the file with this path
Parts = tuple[str, ...] | None  # subfolders of the published layout; None for all that a policy needs

MODEL = "model.safetensors"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
PREPROCESSOR, POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"
LIVE, AVERAGED = "pretrained_model", "pretrained_model_ema"  # LeRobot's folders of one training step
FLAT_CONFIGS = ("checkpoint.json", "config.json", f"{MODEL}.index.json")


class FolderLayout(NamedTuple):
    """The files that one trainer writes. Their names alone tell it, so the Hub need send nothing first."""

    name: str
    matches: Callable[[Has], bool]
    required: Sequence[str]
    configs: Sequence[str]  # this and `tokenizer` are patterns
    tokenizer: Sequence[str]
    parts: Sequence[str] = ()  # subfolders with weights, as diffusers has them; without, those lie in the folder itself

    def require(self, name: object, has: Has, *more: str) -> None:
        if self is layout_of(has) and not self.matches(has):  # then no layout matches
            marks = f"{PREPROCESSOR} (LeRobot), transformer/config.json or export_manifest.json (NVIDIA)"
            raise CheckpointError(f"{name} is not a checkpoint: it has no {marks}, nor norm_stats.json (openpi)")
        for file in (*self.required, *more):
            if not has(file):
                raise CheckpointError(f"{name} is not a {self.name} checkpoint: it has no {file}")


LEROBOT = FolderLayout(
    "LeRobot",
    lambda has: has(PREPROCESSOR) or has(POSTPROCESSOR),
    ["config.json", PREPROCESSOR, POSTPROCESSOR],
    [*FLAT_CONFIGS, ADAPTER_CONFIG, "policy_preprocessor*", "policy_postprocessor*"],
    ["tokenizer/*"],
)


def within(folder: Path) -> Has:
    return lambda file: (folder / file).exists()


def layout_of(has: Has) -> FolderLayout:
    """Returns the first of the families' layouts that matches, or else the first, whose reader says what is lacking."""
    layouts = [layout for reader in checkpoint_readers() for layout in reader.LAYOUTS]
    return next((layout for layout in layouts if layout.matches(has)), layouts[0])


def shards(folder: Path, parts: Parts) -> list[str]:
    """Lists the files of weights, once the configs are in `folder`."""
    if own := layout_of(within(folder)).parts:
        wanted = [part for part in own if parts is None or part in parts]
        return [f"{part}/{name}" for part in wanted for name in shard_names(folder / part)]
    if parts is not None:  # this layout has none of them, which the reader will say
        return []
    return [ADAPTER] if (folder / ADAPTER_CONFIG).exists() else shard_names(folder, MODEL)


def tokenizer_patterns(folder: Path, parts: Parts) -> Sequence[str]:
    return layout_of(within(folder)).tokenizer if parts is None or "text_tokenizer" in parts else []


def is_whole(folder: Path, parts: Parts = None) -> bool:
    with suppress(CheckpointError):
        layout = layout_of(has := within(folder))
        tokenizer = ["text_tokenizer"] if layout.parts and tokenizer_patterns(folder, parts) else []
        return all(map(has, (*layout.required, *tokenizer, *shards(folder, parts))))
    return False


def named_by(folder: Path, file: str) -> list[str]:
    """The JSON and YAML files that a JSON file may mean, relative to `folder`."""
    try:
        names = [text.replace("\\", "/") for text in _texts(read_json(folder / file))]
    except CheckpointError:  # absent, or its reader will report it
        return []
    names = [name for name in names if name.endswith((".json", ".yaml", ".yml"))]
    beside = posixpath.dirname(file)
    return [posixpath.normpath(posixpath.join(beside, each)) for name in names for each in (name, Path(name).name)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for each in value.values():
            yield from _texts(each)
