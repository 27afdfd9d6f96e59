"""Our policy and diffusers', taking turns in one process on the same weights, inputs, precision and threads."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any, cast

import numpy as np
import tokenizers
import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from numpy.typing import NDArray
from PIL import Image
from transformers import PreTrainedTokenizerFast

from evenstep_engines.costs import Clock
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.checkpoint.weights import Shapes
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, schema
from evenstep_policy.cosmos3.layout import media_time
from evenstep_policy.cosmos3.policy import Cosmos3Policy
from evenstep_policy.cosmos3.sampler import UniPC
from evenstep_policy.observation import Observation
from evenstep_service.bench.timing import SEED, Result, alternate, first_calls, ratio
from evenstep_service.bench.workload import Cosmos3Workload

_UNUSED_IMAGE = Image.new("RGB", (16, 16))
_VAE_LAYOUT = {"in_channels": 12, "out_channels": 12, "is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}


class _Captured(Exception):
    pass


class DiffusersBaseline(Cosmos3OmniPipeline):
    """The stock pipeline has another caption, no state row, no guidance interval and its own noise.

    These overrides hand it ours. Its encoder, transformer, scheduler and loop are untouched.
    """

    def pose(self, policy: Cosmos3Policy, observation: Observation, seed: int) -> None:
        """Sets the request that `request` answers."""
        job, settings = policy.prepare(observation, seed), policy.settings
        assert job.canvas is not None
        self._policy, self._job, self._frames = policy, job, settings.action_chunk_size + 1
        self._pixels = torch.from_numpy(job.canvas).permute(2, 0, 1)[None, :, None].to(self.device) / 127.5 - 1
        low, high = settings.guidance_interval or (-np.inf, np.inf)
        timesteps = UniPC(settings.num_steps, settings.shift).timesteps
        self._scales = [settings.guidance if low < timestep < high else 1.0 for timestep in timesteps]
        frames = settings.action_chunk_size // self.vae_scale_factor_temporal + 1
        shapes = (1, policy.config.latent_channel, frames, *policy.canvas.latent_size), policy.layout.shapes["action"]
        draws = (np.random.RandomState(seed).standard_normal(shape).astype(np.float32) for shape in shapes)
        self._noise = [torch.from_numpy(draw).to(self.device) for draw in draws]

    def request(self) -> NDArray[Any]:
        """The actions, in the robot's units."""
        settings = self._policy.settings
        # The domain's number and the image are replaced below.
        action = CosmosActionCondition("policy", settings.action_chunk_size, "droid_lerobot", image=_UNUSED_IMAGE)
        result = self(
            "",
            action=action,
            fps=settings.conditioning_fps,
            num_inference_steps=settings.num_steps,
            guidance_scale=settings.guidance,
            callback_on_step_end=self._choose_guidance,
            output_type="latent",
            enable_safety_check=False,
        )
        return self._policy.robot.actions(result.action[0][settings.history_length :].numpy(), self._job.origin)

    def encode(self, frames: int = 1) -> torch.Tensor:
        return self._encode_video(self._pixels.expand(-1, -1, frames, -1, -1))

    def first_pass(self) -> Callable[[], Any]:
        """The transformer's first call of a request, found without encoding the frames that it never sees."""

        def capture(module: Any, positional: Any, named: dict[str, Any]) -> None:
            arguments.update(named)
            raise _Captured

        arguments: dict[str, Any] = {}
        frames, self._frames = self._frames, 1
        with self.transformer.register_forward_pre_hook(capture, with_kwargs=True), suppress(_Captured):
            self.request()
        self._frames = frames
        return partial(self.transformer, **arguments)

    def tokenize_prompt(self, *_: Any, **__: Any) -> tuple[list[int], list[int]]:
        return list(self._job.tokens), list(self._policy.tokenizer.encode(""))

    def prepare_latents(self, **named: Any) -> tuple[Any, ...]:
        video, _, _, fps, _, _, _, _, _, size, _, _ = super().prepare_latents(**named)
        settings, (noise, actions) = self._policy.settings, (each.clone() for each in self._noise)
        history, width = settings.history_length, self._policy.robot.row_width
        noise[:, :, 0] = video[:, :, 0]
        actions[:history] = self._job.start.clean_rows
        actions[:, width:] = 0
        clean_frames = (torch.arange(noise.shape[2], device=self.device) < 1).float()[:, None, None]
        clean_rows = (torch.arange(len(actions), device=self.device) < history).float()[:, None]
        domain = torch.tensor([settings.domain_id], device=self.device)
        self._guidance_scale = self._scales[0]
        return noise, None, actions, fps, None, clean_frames, None, clean_rows, domain, size, width, [*range(history)]

    def _prepare_action_video_conditioning(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        canvas = self._policy.canvas
        size = torch.tensor([canvas.height, canvas.width, canvas.content_height, canvas.content_width])
        return self._pixels.expand(-1, -1, self._frames, -1, -1), size, canvas.height, canvas.width

    def _prepare_action_segment(self, **named: Any) -> Any:
        """The state rows come before the first action in time."""
        segment, settings = super()._prepare_action_segment(**named), self._policy.settings
        ticks = torch.arange(1 - settings.history_length, settings.action_chunk_size + 1)
        time = media_time(self._policy.config, ticks, settings.conditioning_fps)
        segment["action_mrope_ids"][0] = time + named["mrope_offset"]
        return segment

    def _choose_guidance(self, pipeline: Any, step: int, *_: Any) -> dict[str, Any]:
        self._guidance_scale = self._scales[min(step + 1, len(self._scales) - 1)]
        return {}


def _load_baseline(
    checkpoint: Cosmos3Checkpoint, shift: float, dtype: torch.dtype, device: torch.device
) -> DiffusersBaseline:
    """Without the language head and the video decoder, which a policy never runs."""
    config = asdict(checkpoint.config)
    config |= {"rope_axes_dim": config.pop("mrope_section"), "patch_latent_dim": checkpoint.config.token_width("video")}
    with init_empty_weights():
        transformer = Cosmos3OmniTransformer(**config)
        vae = AutoencoderKLWan(**json.loads(json.dumps(asdict(checkpoint.vae_config))), **_VAE_LAYOUT)  # it needs lists
    transformer.lm_head = vae.post_quant_conv = None
    vae.decoder = torch.nn.Identity()

    def read(weights: Any, names: Shapes) -> dict[str, torch.Tensor]:
        return {
            name: weights.read(name).to(device, torch.float32 if "time_embedder" in name else dtype) for name in names
        }

    state = read(checkpoint.transformer, schema.transformer_shapes(checkpoint.config))
    transformer.load_state_dict(state | {"norm.weight": state["norm_moe_gen.weight"]}, assign=True)  # text's is unread
    vae.load_state_dict(read(checkpoint.vae, schema.encoder_shapes(checkpoint.vae_config)), assign=True)
    baseline = DiffusersBaseline(
        transformer=transformer.to(device).eval(),
        text_tokenizer=PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE())),
        vae=vae.eval(),
        scheduler=UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift),
        enable_safety_checker=False,
        use_native_flow_schedule=True,
    )
    baseline.set_progress_bar_config(disable=True)
    return baseline


def against_diffusers(loaded: LoadedPolicy, workload: Cosmos3Workload, repeats: int, whole: bool) -> Result:
    """Times each stage. `speedup` is their median over ours, and `difference` the answers' relative L2 distance."""
    graphs, clock = loaded.graphs, Clock(loaded.graphs.device)
    observation = replace(workload.observations[0], committed_actions=None)  # diffusers has no such thing
    baseline = _load_baseline(workload.checkpoint, workload.settings.shift, graphs.dtype, graphs.device)
    baseline.pose(cast(Cosmos3Policy, loaded.policy), observation, SEED)
    calls, their_pass = first_calls(loaded, observation), baseline.first_pass()
    encode, denoise, noisy = calls["encode"], calls["denoise"], slice(workload.settings.history_length, None)

    latent_error = _difference(encode.again()["latent"], baseline.encode()[:, :, 0])
    times = alternate(clock, {"ours": encode.again, "diffusers": baseline.encode}, repeats)
    rows = {"encode_one_frame": _row(times["ours"], times["diffusers"], latent_error)}

    velocity_error = _difference(denoise.again()["action_velocity"][0, noisy], their_pass()[2][0][noisy])
    times = alternate(clock, {"ours": denoise.again, "diffusers": their_pass}, repeats)
    rows["denoise_pass"] = _row(times["ours"], times["diffusers"], velocity_error)

    result = {"version": version("diffusers"), "timing": clock.name, "stages": rows}
    if whole:
        requests, facts = _requests(loaded, replace(workload, observations=[observation]), baseline, repeats)
        result |= facts | {"stages": rows | requests}
    return result


def _requests(
    loaded: LoadedPolicy, workload: Cosmos3Workload, baseline: DiffusersBaseline, repeats: int
) -> tuple[Result, Result]:
    policy, observation, frames = loaded.policy, workload.observations[0], workload.settings.action_chunk_size + 1
    job, their_passes = policy.prepare(observation, SEED), list[None]()
    while not job.done:
        policy.step([job])
    with baseline.transformer.register_forward_hook(lambda *_: their_passes.append(None)):
        ours, theirs = policy.finish(job).actions, baseline.request()
    seeds = count(SEED + 1)  # a seed that comes again would find its noise already drawn

    def known_prompt() -> None:
        policy.infer(observation, next(seeds))

    def new_prompt() -> None:
        cast(Cosmos3Policy, policy).cache.clear()
        known_prompt()

    contenders = {
        "known": known_prompt,
        "diffusers": baseline.request,
        "new": new_prompt,
        "encode": first_calls(loaded, observation)["encode"].again,
        "clip": lambda: baseline.encode(frames),
    }
    times, error = alternate(Clock(loaded.graphs.device), contenders, repeats), _difference(ours, theirs)
    rows = {
        "encode": _row(times["encode"], times["clip"], None),
        "request": _row(times["known"], times["diffusers"], error),
        "request_new_prompt": _row(times["new"], times["diffusers"], error),
    }
    return rows, {
        "frames_encoded": frames,
        "forward_passes": {"ours": job.forward_passes, "diffusers": len(their_passes)},
        "largest_action_difference": float(np.abs(ours - theirs).max()),
    }


def _row(ours: Result, theirs: Result, difference: float | None) -> Result:
    return {"ours": ours, "diffusers": theirs, "speedup": ratio(theirs, ours), "difference": difference}


def _difference(ours: Any, theirs: Any) -> float:
    ours, theirs = (torch.as_tensor(each).cpu().double() for each in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())
