"""How a policy is run, as opposed to what it computes. Importing this does not import torch."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenstep_policy.errors import SettingsError

BACKENDS = ("tensorrt", "onnxruntime", "torch")
_PRECISION_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class EngineOptions:
    backend: str = _option("auto", f"What runs the model: auto, {', '.join(BACKENDS)}.")
    precision: str | None = _option(None, "fp32 or bf16. Default: bf16 on a GPU, fp32 on the CPU.")
    cache_dir: Path | None = _option(None, "Where built engines are kept. Default: ~/.cache/evenstep.")
    max_rows: int | None = _option(None, "Most rows in one denoise call; a guided request has two. Default: 4.")
    prompt_buckets: tuple[int, ...] | None = _option(None, "Token counts to which prompts are padded.")
    prompt_cache_bytes: int = _option(2**30, "Device memory for the keys and values of recent prompts.")

    def __post_init__(self) -> None:
        if self.backend not in ("auto", *BACKENDS):
            raise SettingsError(f"backend: got {self.backend!r}, need one of auto, {', '.join(BACKENDS)}")
        if self.prompt_cache_bytes < 0:
            raise SettingsError(f"prompt_cache_bytes: got {self.prompt_cache_bytes}, need 0 or more")
        object.__setattr__(self, "precision", _PRECISION_ALIASES.get(self.precision or "", self.precision))

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "evenstep"))
