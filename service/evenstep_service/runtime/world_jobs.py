"""From a world-model task to its result, wherever it came from."""

import logging
import secrets
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from evenstep_client import Generation
from evenstep_client.protocol.clips import ArrayClip, open_clip
from evenstep_client.protocol.images import MAX_IMAGE_PIXELS, decode_image
from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.proto import read_image, read_video
from evenstep_client.protocol.world import OPTION_FIELDS
from evenstep_client.v1 import world_model_pb2 as pb
from evenstep_policy.cosmos3.world.task import Clip, Limits, Task
from evenstep_policy.errors import SettingsError
from evenstep_service.config.options import WorldOptions, WorldSizes
from evenstep_service.errors import ServingError
from evenstep_service.runtime.background import JobTurns, in_thread
from evenstep_service.runtime.guardrails import Guardrail, checked
from evenstep_service.runtime.service import InferenceService

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_policy.cosmos3.policy import Cosmos3Policy
    from evenstep_policy.cosmos3.world.geometries import JobGeometry
    from evenstep_policy.cosmos3.world.run import Progress
    from evenstep_policy.policy import Turn

logger = logging.getLogger(__name__)

_OPTION_NAMES = {field: name for name, field in OPTION_FIELDS.items()}
_MAX_ACTION_VALUES = 1024


def planned_geometries(sizes: WorldSizes) -> "list[JobGeometry]":
    from evenstep_policy.cosmos3.world.geometries import parse_geometry

    planned = [parse_geometry(name) for name in (sizes.geometries or "").replace(",", " ").split()]
    for each in planned:
        if each.width * each.height > sizes.max_pixels or each.frames > sizes.max_frames:
            raise SettingsError(f"--geometries: {each} is beyond --max-pixels or --max-frames")
    return planned


class WorldJob:
    """Construction refuses all that it can, having decoded one frame of each input at most.

    Setting `stopped` ends the job's work on the host, such as decoding an input.
    """

    def __init__(
        self,
        rpc: str,
        message: pb.GenerationTask,
        world: "LoadedWorld",
        options: WorldOptions,
        guardrail: Guardrail | None,
        stopped: threading.Event | None = None,
    ) -> None:
        from evenstep_policy.cosmos3.world.selection import accept

        self._model, self._guardrail, self._wants_latents = world.model, guardrail, message.return_latents
        self._engine, self._may_delay_robots = world.graphs.engine, options.jobs_may_delay_robots
        self._stopped, self.in_stretches = stopped or threading.Event(), message.in_stretches
        if self._wants_latents and guardrail is not None:
            raise InputError("return_latents", "the guardrail cannot check latents, so this server sends none")
        if bool(message.actions) != (rpc == "ForwardDynamics") and rpc != "InverseDynamics":
            raise InputError("actions", "ForwardDynamics needs them, and no other call takes them")
        task = _task(rpc, message, options.max_frames, self.check)
        self._order = accept(task, world.model, Limits(options.max_pixels, options.max_frames))
        self.output_count = self._order.settings.num_outputs
        if not options.unplanned_geometries and not world.is_planned(self._order.geometry):
            planned = ", ".join(map(str, world.geometries)) or "none"
            raise InputError("geometry", f"got {self._order.geometry}, and this server runs only its own: {planned}")

    def check(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    async def run_beside_robots(
        self,
        service: InferenceService,
        loaded: "LoadedPolicy | None",
        request_id: str,
        progress: "Progress",
        consume: Callable[[Iterator[Generation]], None],
    ) -> None:
        """Runs the job, as fast as `consume` takes segments on its thread. `loaded` is the same weights' policy."""

        def on_wait(needed: float, spare: float) -> None:
            cause = f"a pass may take {needed:.2g} s, and the robots being served can spare {max(spare, 0):.2g} s"
            logger.warning("job %s waits: %s; --jobs-may-delay-robots would run it", request_id, cause)
            progress("queued", 0, 1)

        def on_progress(stage: str, done: int, total: int) -> None:
            if stage == "denoising" and done:
                turns.trust_timings()
            progress(stage, done, total)

        def stop() -> None:
            self._stopped.set()
            turns.stop()

        def work() -> None:
            with closing(self.segments(request_id, turns.take, on_progress)) as segments:
                consume(segments)

        seconds = None if self._may_delay_robots else self._longest_pass(loaded)
        turns = JobTurns(service.scheduler, self._engine, service.admission.empty, seconds, on_wait)
        await in_thread(work, stop)

    def _longest_pass(self, loaded: "LoadedPolicy | None") -> float:
        """Seconds, from the policy's pass on the same tower, taking all of that for attention, which is quadratic."""
        if loaded is None:
            return 0.0
        timings = loaded.costs or loaded.graphs.warmup_seconds
        seconds = min((each / shape.rows for shape, each in timings.items() if shape.graph == "denoise"), default=0.0)
        tokens = sum(count for _, count in self._order.geometry.graph_geometries(self._model.sound)[0].tokens)
        policy_tokens = sum(count for _, count in cast("Cosmos3Policy", loaded.policy).layout.tokens)
        return seconds * max(1.0, tokens / policy_tokens) ** 2

    def segments(self, request_id: str, turn: "Turn", progress: "Progress") -> Generator[Generation, None, None]:
        self._check_texts()
        with closing(self._unchecked(request_id, turn, progress)) as segments:
            yield from segments if self._guardrail is None else checked(self._guardrail, segments)

    def _check_texts(self) -> None:
        from evenstep_policy.cosmos3.world.captions import without_escapes

        task, settings = self._order.task, self._order.settings
        texts = {"prompt": without_escapes(task.prompt), "system_text": task.options.get("system_text", "")}
        if settings.guidance < 1:  # the negative prompt is then followed rather than avoided
            texts["negative_prompt"] = without_escapes(task.negative_prompt)
        for name, text in texts.items():
            # NVIDIA's refuses an empty prompt, which is what dynamics has by default.
            if self._guardrail is not None and text.strip() and not self._guardrail.allows_prompt(text):
                raise ServingError("GUARDRAIL_BLOCKED", "the guardrail refused it", name)

    def _unchecked(self, request_id: str, turn: "Turn", progress: "Progress") -> Generator[Generation, None, None]:
        from evenstep_policy.cosmos3.world.run import Run

        task, mode, settings, sound = self._order.task, self._order.mode, self._order.settings, self._model.sound
        run = Run(self._model, settings, task.seed, turn, progress)
        for output in mode.generate(task, run):
            latents = output.latents if self._wants_latents else None
            if any(array is not None for array in (output.video, output.sound, output.actions, latents)):
                yield Generation(
                    mode.name,
                    task.seed,
                    settings.fps,
                    run.forward_passes,
                    request_id,
                    video=output.video,
                    sound=output.sound,
                    sample_rate=sound.sample_rate if sound and task.sound else None,
                    # A view would keep its chunk's whole state, with the video's tokens, until the job ends.
                    actions=None if output.actions is None else output.actions.copy(),
                    latents=latents,
                    index=output.index,
                )


def _task(rpc: str, message: pb.GenerationTask, max_frames: int, check: Callable[[], None]) -> Task:
    kinds = [control.kind for control in message.controls]
    if len(set(kinds)) != len(kinds) or len(kinds) > 5:
        raise InputError("controls", "need each kind at most once")
    if unknown := UnknownFieldSet(message.options):
        raise InputError("options", f"got field {unknown[0].field_number}, which only a newer server knows")
    image = read_image("image", message.image)
    return Task(
        prompt=message.prompt,
        seed=message.seed if message.HasField("seed") else secrets.randbits(31),
        negative_prompt=message.negative_prompt,
        image=None if image is None else ArrayClip(decode_image("image", image)[None], "image"),
        video=_clip("video", message.video, max_frames, check),
        controls={
            each.kind: _clip(f"controls.{each.kind:.20}", each.video, max_frames, check) for each in message.controls
        },
        actions=_actions(message, max_frames),
        sound=message.sound,
        infers_actions=rpc == "InverseDynamics",
        predicts_actions=rpc == "PredictActions",
        options={
            _OPTION_NAMES.get(field.name, field.name): _option(value) for field, value in message.options.ListFields()
        },
    )


def _option(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    return (value.low, value.high) if hasattr(value, "low") else tuple(value[:1000])


def _clip(key: str, message: pb.InputVideo, max_frames: int, check: Callable[[], None]) -> Clip | None:
    if not message.HasField("raw"):
        return open_clip(key, message.encoded, max_frames, check) if message.HasField("encoded") else None
    frames = read_video(key, message.raw)
    if frames[0, ..., 0].size > MAX_IMAGE_PIXELS:
        raise InputError(key, f"need frames of at most {MAX_IMAGE_PIXELS // 10**6} megapixels")
    return ArrayClip(frames, key, max_frames, check)


def _actions(message: pb.GenerationTask, max_frames: int) -> Any:
    if not message.actions:
        return None
    widths = {len(row.values) for row in message.actions}
    if len(message.actions) > max_frames or len(widths) > 1 or not 0 < min(widths) <= _MAX_ACTION_VALUES:
        raise InputError("actions", f"need at most {max_frames} rows, each with one value for each of the robot's")
    return np.array([row.values[:] for row in message.actions], np.float32)
