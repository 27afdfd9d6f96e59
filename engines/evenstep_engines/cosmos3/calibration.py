"""Finds FP8's scales: a ModelOpt export's own, or by running the eager policy on the user's observations."""

import gc
import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.backends.offload import StreamedTower
from evenstep_engines.cache.identity import weights_digest
from evenstep_engines.cosmos3.graphs import Cosmos3Spec, graph_spec
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.errors import CacheError
from evenstep_engines.family import Calibration, HostGraphs
from evenstep_engines.memory import require_memory
from evenstep_engines.options import CalibrationSample, EngineOptions
from evenstep_engines.parity.reference import there_and_back
from evenstep_engines.store import digest, lock_of, read_versioned, try_to_store
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.modelopt import ModelOptWeights
from evenstep_policy.cosmos3.graphs import GRAPH_VERSION
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.model.quantised import exported_scales, layer_paths, stored_layers
from evenstep_policy.cosmos3.policy import Cosmos3Job, Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.tokenizer import Tokenizer, load_tokenizer
from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.model import fp8
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.observation import Observation
from evenstep_policy.robots.built_in import DROID

logger = logging.getLogger(__name__)

# Raise this when the format or the method changes: every stored calibration is then done again.
CALIBRATION_VERSION = 1
HEADROOM = 2.0  # inputs at least this many times the largest seen still fit

_PROMPT_CACHE_BYTES = 2**28
# Stored keys and seeds come from a hash in which these, if they came under OpenPI's keys, are fields of their own.
_HASHED_APART = (*DROID.cameras.names, "joint_position", "gripper_position", "eef_pos", "eef_quat")


def find_scales(
    checkpoint: Cosmos3Checkpoint,
    settings: Cosmos3Settings,
    options: EngineOptions,
    backend: Backend,
    given: Calibration,
) -> Scales:
    """Returns an export's own scales, stored ones, or new ones. The observations' order and names do not count."""
    exported = exported_scales(checkpoint)
    if not given.observations and not exported:
        raise SettingsError("precision: fp8 needs --calibration, a folder of observations from your robot")
    capability = cuda.compute_capability() if backend.uses_gpu else None
    if capability is not None and capability < fp8.FIRST_CAPABILITY:
        raise SettingsError(f"precision: fp8 needs SM89 or later, and this GPU is {cuda.gpu_name()}; use bf16")
    if exported:
        return exported
    tokenizer, samples = load_tokenizer(checkpoint), {_content_digest(each): each for each in given.observations}
    weights = [weights_digest(part, options.cache_folder) for part in (checkpoint.transformer, checkpoint.vae)]
    model = weights, checkpoint.config, checkpoint.vae_config, tokenizer.digest
    key = digest(CALIBRATION_VERSION, GRAPH_VERSION, model, settings.as_json(), sorted(samples))
    path = options.cache_folder / "calibrations" / f"{key[:20]}.json"
    if scales := _read(path, key):
        return scales
    if not options.build:
        raise CacheError(
            f"{path.parent} has no usable FP8 calibration for this checkpoint, these settings and these observations, "
            "and --no-build forbids making one; run `evenstep build` with the same flags"
        )
    with ExitStack() as lock:
        with suppress(OSError):  # `try_to_store` reports an unwritable cache
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.enter_context(lock_of(path))
        if scales := _read(path, key):  # another process was first
            return scales
        if path.exists():
            logger.warning("%s is damaged; calibrating again", path)
        device, precision = ("cpu", "fp32") if capability is None else ("cuda", "bf16")
        common = checkpoint, policy_geometry(checkpoint.config, settings), Cosmos3Plan(), precision
        text = graph_spec("prefill", *common, offloaded=bool(options.offload_text))
        specs = [graph_spec("encode", *common), text, graph_spec("denoise", *common)]
        scales = _calibrate(specs, settings, tokenizer, samples, torch.device(device), given)
        content = {"version": CALIBRATION_VERSION, "checksum": digest(key, scales), "scales": scales}
        try_to_store(path, json.dumps(content, indent=1), "the next start will calibrate again")
    gc.collect()
    torch.cuda.empty_cache()  # TensorRT cannot use what torch's allocator keeps
    return scales


def _calibrate(
    specs: Sequence[Cosmos3Spec],
    settings: Cosmos3Settings,
    tokenizer: Tokenizer,
    samples: Mapping[str, Observation],
    device: torch.device,
    given: Calibration,
) -> Scales:
    """Runs the three graphs eagerly, and notes the largest input of each layer that FP8 will replace."""
    (_, observer, on_device), config, largest = given, specs[0].config, dict[str, Tensor]()
    require_memory(specs, on_gpu=device.type == "cuda")
    with cuda.loading(device.type == "cuda"):
        modules: dict[str, Any] = {
            spec.graph: StreamedTower(spec, device) if spec.offloaded else spec.module(device) for spec in specs
        }

    def note(path: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        magnitude = inputs[0].abs().max()
        largest[path] = torch.maximum(largest.get(path, magnitude), magnitude)  # keeps a NaN

    for path in layer_paths(config.num_hidden_layers):
        modules["denoise"].get_submodule(path).register_forward_pre_hook(partial(note, path))
    graphs = HostGraphs(
        specs, lambda shape, feed: on_device(partial(there_and_back, device, modules[shape.graph], feed))
    )
    policy = Cosmos3Policy(config, settings, tokenizer, graphs, PromptCache(_PROMPT_CACHE_BYTES))
    observer.progress("calibrating", 0, len(samples))
    for done, (content, observation) in enumerate(samples.items(), 1):
        job = _prepare(policy, observation, seed=int(content[:7], 16), number=done)
        while not job.done:
            policy.step([job])
        observer.progress("calibrating", done, len(samples))
    found = on_device(lambda: {path: float(value) for path, value in largest.items()})
    if broken := [path for path, value in found.items() if not math.isfinite(value)]:
        raise CheckpointError(f"the weights give NaN or infinity at the input of {broken[0]}, so FP8 has no scale")
    return {path: fp8.scale_for(value * HEADROOM) for path, value in found.items()}


def _prepare(policy: Cosmos3Policy, observation: Observation, seed: int, number: int) -> Cosmos3Job:
    try:
        return policy.prepare(observation, seed)
    except InvalidInput as error:
        origin = observation.origin if isinstance(observation, CalibrationSample) else f"observation {number}"
        raise SettingsError(f"calibration: {origin}: {error}") from None


def _content_digest(observation: Observation) -> str:
    def described(value: object) -> object:
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, Mapping):
            return {name: described(each) for name, each in value.items()}
        array = np.asarray(value)
        return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()

    images, state = dict(observation.images), dict(observation.state)
    parts: dict[str, Any] = {part.name: getattr(observation, part.name) for part in fields(Observation)}
    parts |= {
        "images": images,
        "state": state,
        "committed_action_space": parts["committed_action_space"] or "joint_pos",
    }
    own = observation.openpi_names if isinstance(observation, CalibrationSample) else ()
    for name in _HASHED_APART:
        parts[name.removesuffix("_left")] = images.pop(name, state.pop(name, None)) if name in own else None
    if parts["gripper_position"] is not None:
        parts["gripper_position"] = parts["gripper_position"][:, 0]
    parts = {name: described(part) for name, part in parts.items()}
    return digest({name: part for name, part in parts.items() if part != {}})  # stored keys predate the named ones


def _read(path: Path, key: str) -> Scales | None:
    """None if there is nothing to trust."""
    stored = read_versioned(path, CALIBRATION_VERSION)
    return stored.get("scales") if stored.get("checksum") == digest(key, stored.get("scales")) else None


def report_precision(
    checkpoint: Cosmos3Checkpoint, settings: Cosmos3Settings, options: EngineOptions, backend: Backend
) -> None:
    """Says where the arithmetic differs from what the export describes. `options` have been decided."""
    if not isinstance(weights := checkpoint.transformer, ModelOptWeights):
        return
    if options.precision != "fp8":
        reason = "--precision says so" if options.precision else why_not_fp8(checkpoint, settings, backend)
        precision = options.precision or backend.precisions[0]
        logger.warning("this FP8 export runs in %s on dequantised weights, because %s", precision, reason)
        return
    if not (scales := exported_scales(checkpoint)):
        return  # it is calibrated like any other checkpoint
    used = sum(len(layers) for path, layers in stored_layers(checkpoint.config).items() if path in scales)
    logger.info(
        "%d layers of this FP8 export run in FP8 with its own scales, and %d on dequantised weights",
        used,
        len(weights.scales) - used,
    )
    if options.calibration is not None:
        logger.warning("--calibration is not used, because this FP8 export has its own scales")
    if (steps := weights.unrounded_steps) and options.unrounded_steps is None:
        logger.warning(
            "this export's diffusion_step_policy keeps the inputs of %d steps in 16 bits, but fp8 rounds them in "
            "every step; --unrounded-steps %d %d follows it, and --precision %s rounds them in none",
            steps,
            *weights.unrounded_ends,
            backend.precisions[0],
        )


def why_not_fp8(checkpoint: Cosmos3Checkpoint, settings: Cosmos3Settings, backend: Backend) -> str | None:
    """Says why a checkpoint does not run in FP8 unasked."""
    weights = checkpoint.transformer
    if not isinstance(weights, ModelOptWeights) or not exported_scales(checkpoint):
        return "it has no scales for the generation tower"
    if weights.unrounded_steps >= settings.num_steps:
        return f"its diffusion_step_policy keeps the inputs of all {settings.num_steps} steps in 16 bits"
    if weights.unrounded_steps:
        follow = "--precision fp8 --unrounded-steps {} {}".format(*weights.unrounded_ends)
        return f"its diffusion_step_policy keeps some steps in 16 bits; `{follow}` follows it, in more memory"
    if not backend.uses_gpu or (cuda.compute_capability() or ()) < fp8.FIRST_CAPABILITY:
        return "only a GPU of SM89 or later multiplies in FP8"
    return None
