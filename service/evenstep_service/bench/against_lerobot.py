"""Our policy and LeRobot's, taking turns on the same weights, inputs, precision and threads.

LeRobot needs other versions of our dependencies, so it runs in a process of its own: see `lerobot_process`.
"""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from safetensors.torch import save_file

from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, as_cosmos3, names, schema
from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT
from evenstep_policy.cosmos3.policy import Cosmos3Job, Cosmos3Policy
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.bench.timing import SEED, Result, ratio, summary, take_turns
from evenstep_service.bench.workload import Cosmos3Workload

_TEXT_FIELDS = (
    "hidden_act", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "rms_norm_eps",
)  # fmt: skip
_SAME_IN_FLOAT32 = 1e-3  # relative L2; rounding gives about 1e-5, and any other computation far more


def check_settings(settings: Cosmos3Settings) -> None:
    if settings.history_length != settings.use_state:
        raise SettingsError("--against lerobot: LeRobot takes no history; need --history-length 1, or 0 without state")


def against_lerobot(loaded: LoadedPolicy, workload: Cosmos3Workload, repeats: int, python: Path) -> Result:
    """Times whole requests. `speedup` is their median over ours, and `difference` the answers' relative L2 distance."""
    policy, seeds = loaded.policy, count(SEED + 2, 2)  # never one whose noise is already drawn
    observation = replace(workload.observations[0], committed_actions=None)  # LeRobot has no such thing

    def our_request() -> Result:
        wall, cpu = time.perf_counter(), time.process_time()
        policy.infer(observation, next(seeds))
        return {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}

    job = policy.prepare(observation, SEED)
    with _started(python, loaded, job) as (their_request, versions):
        while not job.done:
            policy.step([job])
        ours, first = policy.finish(job).actions, their_request()  # which also warms both
        theirs = policy.robot.actions(np.array(first["rows"], np.float32)[:, : policy.robot.row_width], job.origin)
        difference = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        if loaded.precision == "fp32" and not difference <= _SAME_IN_FLOAT32:
            raise EvenstepError(f"LeRobot's actions differ from ours by {difference:.2g}, so the times would mislead")
        costs = take_turns({"ours": our_request, "lerobot": their_request}, repeats)
    result = versions | {
        "difference": difference,
        "forward_passes": {"ours": job.forward_passes, "lerobot": first["passes"]},
    }
    for clock, key in (("wall_clock", "wall_s"), ("cpu_time", "cpu_s")):
        times = {name: summary([cost[key] for cost in each]) for name, each in costs.items()}
        result[clock] = times | {"speedup": ratio(times["lerobot"], times["ours"])}
    return result


@contextmanager
def _started(python: Path, loaded: LoadedPolicy, job: Cosmos3Job) -> Iterator[tuple[Callable[[], Result], Result]]:
    """Starts LeRobot's process, and gives a function that times one request there, and its versions."""
    with TemporaryDirectory(prefix="evenstep-lerobot-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(_description(loaded)))
        save_file(_inputs(cast(Cosmos3Policy, loaded.policy), job), folder / "inputs.safetensors")
        # -P, or this package's modules would hide the libraries that have their names.
        command = [str(python), "-P", str(Path(__file__).with_name("lerobot_process.py")), name]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        try:
            hello = _ask(process)
            _ask(process, _write_weights(as_cosmos3(loaded.checkpoint, "bench"), hello.pop("keys"), folder))
            yield partial(_ask, process, "request"), hello
        finally:
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()


def _ask(process: "subprocess.Popen[str]", message: object = None) -> Result:
    assert process.stdout
    if message is not None:
        with suppress(BrokenPipeError):  # then no line comes back either
            print(json.dumps(message), file=process.stdin, flush=True)
    if line := process.stdout.readline():
        return dict(json.loads(line))
    raise EvenstepError(
        f"LeRobot's process ended with status {process.wait()}, and its error is above; "
        "--lerobot-python needs a Python that has lerobot[cosmos3] 0.7.1"
    )


def _description(loaded: LoadedPolicy) -> Result:
    """In the words of LeRobot's configuration."""
    policy = cast(Cosmos3Policy, loaded.policy)
    config, settings = policy.config, policy.settings
    rope = {"rope_type": "default", "rope_theta": config.rope_theta, "mrope_section": config.mrope_section}
    return {
        "family": config.model_name,
        "text": {name: getattr(config, name) for name in _TEXT_FIELDS} | {"rope_parameters": rope},
        "vae": asdict(as_cosmos3(loaded.checkpoint, "bench").vae_config),
        "width": policy.robot.row_width,
        "dtype": str(loaded.graphs.dtype).removeprefix("torch."),
        "device": loaded.graphs.device.type,
        "threads": torch.get_num_threads(),
        "policy": {
            "base_fps": config.base_fps,
            "max_action_dim": config.action_dim,
            "num_embodiment_domains": config.num_embodiment_domains,
            "temporal_modality_margin": config.unified_3d_mrope_temporal_modality_margin,
            "timestep_scale": config.timestep_scale,
            "chunk_size": settings.action_chunk_size,
            "n_action_steps": settings.action_chunk_size,
            "domain_id": settings.domain_id,
            "fps": settings.conditioning_fps,
            "use_state": settings.use_state,
            "view_size": (settings.image_height, settings.image_width),
            "num_inference_steps": settings.num_steps,
            "guidance_scale": settings.guidance,
            "guidance_interval": settings.guidance_interval,
            "sampling_shift": settings.shift,
        },
    }


def _inputs(policy: Cosmos3Policy, job: Cosmos3Job) -> dict[str, torch.Tensor]:
    """What LeRobot's processors would hand its model, and our noise."""
    settings = policy.settings
    grid = (settings.action_chunk_size // FRAMES_PER_LATENT + 1, *policy.canvas.latent_size)
    inputs: dict[str, Any] = {
        "input_ids": torch.tensor(job.tokens),
        "negative_input_ids": torch.tensor(policy.tokenizer.encode("")),
        "pixel_values_videos_gen": torch.tensor(job.canvas).permute(2, 0, 1)[:, None] / 127.5 - 1,
        "video_grid_thw_gen": torch.tensor(grid),
        "second_per_grid_ts_gen": torch.tensor(FRAMES_PER_LATENT / settings.conditioning_fps),
    }
    for name, shape in (("video", (policy.config.latent_channel, *grid)), ("action", policy.layout.shapes["action"])):
        inputs[f"{name}_noise"] = torch.from_numpy(np.random.RandomState(SEED).standard_normal(shape)).float()
    if settings.use_state:
        inputs["state"] = job.start.clean_rows[0]
    return {name: tensor[None].contiguous() for name, tensor in inputs.items()}


def _write_weights(checkpoint: Cosmos3Checkpoint, keys: list[str], folder: Path) -> list[str]:
    """Those of LeRobot's `keys` that a policy reads, a file for each so that no process holds them twice."""
    written = []
    for weights, wanted, rename in (
        (checkpoint.transformer, schema.transformer_shapes(checkpoint.config), names.from_lerobot),
        (checkpoint.vae, schema.encoder_shapes(checkpoint.vae_config), names.from_lerobot_vae),
    ):
        theirs = {rename(key): key for key in keys}
        for name in wanted:
            if name not in theirs:
                raise SettingsError(f"--against lerobot: LeRobot's model has no place for this checkpoint's {name}")
            save_file({"weight": weights.read(name).contiguous()}, folder / f"{theirs[name]}.safetensors")
            written.append(theirs[name])
    return written
