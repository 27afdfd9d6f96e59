"""How a policy is run, as opposed to what it computes. Importing this does not import torch."""

import os
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from evenstep_engines.kernel_names import AUTO, TRADES, Kernels, ordered, parse_kernels
from evenstep_policy.errors import SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.values import setting

BACKENDS = ("tensorrt", "tensorrt-opset20", "onnxruntime", "torch", "torch-uncompiled")
CPU_BACKENDS = ("onnxruntime",)  # these never use a GPU
_PRECISION_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
PLAIN_MARK = ", opset 20"  # ends the backend_version of an engine that is built from the plainer graph


@dataclass(frozen=True)
class CalibrationSample(Observation):
    origin: str = ""  # its file, for error messages
    openpi_names: tuple[str, ...] = ()  # of the cameras and columns that came under OpenPI's keys


@dataclass(frozen=True)
class EngineOptions:
    backend: str = setting("auto", f"{', '.join(BACKENDS)}, or auto for the first that works on this machine.")
    precision: str | None = setting(
        None, "fp32, bf16, fp16 or fp8. Default: bf16 on a GPU (fp8 for an FP8 export), fp32 on the CPU."
    )
    cache_dir: Path | None = setting(None, "Where engines are kept. Default: evenstep in $XDG_CACHE_HOME or ~/.cache.")
    max_rows: int | None = setting(
        None, "Most rows in one denoise call; a guided request has two. Default: 4, or 8 for short rows on a GPU."
    )
    prompt_buckets: tuple[int, ...] | None = setting(
        None, "Token counts to which prompts are padded. Any list is completed to cover every length."
    )
    prompt_cache_bytes: int = setting(2**30, "Device memory for the keys and values of recent prompts.")
    calibration: Path | None = setting(None, "For fp8: observations, recordings or a LeRobot dataset to calibrate on.")
    dataset_features: str | None = setting(
        None, "Pairs a robot's cameras, state and action with a dataset's features: 'NAME=FEATURE ...'."
    )
    costs: Path | None = setting(None, "A table from `bench --save`, to schedule by instead of the warm-up's timings.")
    build: bool = setting(True, "Build engines that the cache lacks; --no-build refuses instead.")
    offload_text: bool | None = setting(
        None, "Keep the text tower on the host, which slows new prompts. Default: only if the GPU is too small."
    )
    keep_tokens: float | None = setting(
        None, "Prune the future video to this share of its tokens after the first pass. Changes the actions."
    )
    unrounded_steps: tuple[int, ...] | None = setting(
        None, "For fp8: how many of the FIRST and LAST steps run without it, on a second copy of the weights."
    )
    trim_last_layer: bool = setting(False, "Compute only the actions in the last layer of the last step. Exact.")
    parity: str = setting("enforce", "When an engine fails the parity gate: enforce refuses it, warn serves anyway.")
    devices: tuple[int, ...] | None = setting(
        None, "GPUs that share each call's rows, such as 0,1: guidance branches, or different requests. Default: 0."
    )
    kernels: str = setting(
        AUTO,
        "auto times the candidates at the first start on a GPU; stock, or names such as cudnn,fused-up, pin them.",
    )
    fp8_attention: bool = setting(False, "For fp8: round attention's inputs to FP8 too, which changes the actions.")
    fast_accumulation: bool = setting(False, "For fp8 on torch: sum products in fewer bits, which changes the actions.")

    def __post_init__(self) -> None:
        parse_kernels(self.kernels)
        self._check_devices()
        if self.parity not in ("enforce", "warn"):
            raise SettingsError(f"parity: got {self.parity!r:.40}, need enforce or warn")
        if self.backend not in ("auto", *BACKENDS):
            raise SettingsError(f"backend: got {self.backend!r}, need one of auto, {', '.join(BACKENDS)}")
        if self.prompt_cache_bytes < 0:
            raise SettingsError(f"prompt_cache_bytes: got {self.prompt_cache_bytes}, need 0 or more")
        object.__setattr__(self, "precision", _PRECISION_ALIASES.get(self.precision or "", self.precision))
        if self.calibration is not None and self.precision != "fp8":
            raise SettingsError("calibration: only fp8 uses it; add --precision fp8, or leave it out")
        if self.keep_tokens is not None and not 0 < self.keep_tokens <= 1:
            raise SettingsError(f"keep_tokens: got {self.keep_tokens}, need a share above 0 and at most 1")
        if (steps := self.unrounded_steps) is not None and (len(steps) != 2 or min(steps) < 0):
            raise SettingsError(f"unrounded_steps: got {steps!r:.60}, need two counts of steps, such as 0 1")
        if self.keep_tokens is not None and any(steps or ()):
            raise SettingsError("unrounded_steps: it cannot be combined with --keep-tokens; leave one of them out")

    def _check_devices(self) -> None:
        if (devices := self.devices) is None:
            return
        if not devices or devices[0] != 0 or min(devices) < 0 or len(set(devices)) < len(devices):
            need = "different numbers that begin with 0; CUDA_VISIBLE_DEVICES chooses which GPUs they are"
            raise SettingsError(f"devices: got {list(devices)!r:.80}, need {need}")
        if len(devices) > (rows := self.max_rows or 4):
            raise SettingsError(f"devices: a call has at most {rows} rows to share; need --max-rows {len(devices)}")

    @property
    def asked_kernels(self) -> Kernels:
        trades = compress(TRADES, (self.fp8_attention, self.fast_accumulation))
        return ordered([*parse_kernels(self.kernels), *trades])

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "evenstep"))
