"""How a ModelOpt FP8 export runs: in FP8 with its own scales, or on dequantised weights."""

import logging

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.options import EngineOptions
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.modelopt import ModelOptWeights
from evenstep_policy.cosmos3.model.quantised import exported_scales, stored_layers
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.model import fp8

logger = logging.getLogger(__name__)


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
