"""The policies that answer NVIDIA's HTTP protocol: one for each request geometry, all on one checkpoint's weights."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evenstep_client.protocol.messages import Request
from evenstep_policy.cosmos3.settings import Cosmos3Settings, resolution_for, resolve_settings
from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.json_files import read_json
from evenstep_policy.robots.base import WHOLE_STATE, Cameras, Caption, Column, RobotSpec
from evenstep_policy.robots.built_in import is_droid
from evenstep_policy.robots.choice import ROBOT_FLAGS
from evenstep_policy.robots.domains import domain_id
from evenstep_policy.robots.normalization import METHODS, Normalization, read_statistics
from evenstep_service.config.options import HttpOptions, RequestGeometry
from evenstep_service.errors import ServingError
from evenstep_service.runtime.batching import Estimates
from evenstep_service.runtime.models import ServedPolicy
from evenstep_service.runtime.swap_checks import check_same_robot

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.geometries import PolicyGeometries
    from evenstep_policy.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_NVIDIA_DEFAULTS = {
    "num_steps": 30,
    "guidance": 1.0,
    "guidance_interval": None,
    "shift": 5.0,
    "action_chunk_size": 16,
    "conditioning_fps": 20,
}
# At exactly these sizes NVIDIA's server leaves the tier of the shorter side for one that we do not have.
_TIER_768 = {(1184, 880), (880, 1184), (1360, 768), (768, 1360)}
_SAME_SHAPE = 1.1  # ratio of aspect ratios
_CAPTION = Caption(idle_frame=True, style="http")
MAX_GEOMETRIES = 16  # each holds its noise and its position tables, some on the device
# Its own, so that loading weights holds up no request's preparation. One, so that a batch's items get the same policy.
_MAKER = ThreadPoolExecutor(1, thread_name_prefix="http-policy")


@dataclass(frozen=True, kw_only=True)
class RequestWithGeometry(Request):
    geometry: RequestGeometry


class HttpSettings:
    """A request's settings. A robot's description decides them; else the request, and other ports stay DROID's."""

    def __init__(self, checkpoint: "Checkpoint", overrides: Mapping[str, Any]) -> None:
        from evenstep_policy.cosmos3.checkpoint import as_cosmos3  # imports torch

        checkpoint = as_cosmos3(checkpoint, "--http-port")
        if checkpoint.not_a_policy:
            raise SettingsError(f"--http-port needs a policy, and {checkpoint.not_a_policy}")
        self._model_name, stored = checkpoint.model_name, checkpoint.stored_settings
        self.has_robot = bool(overrides.get("robot") or stored.get("robot"))
        self.main_overrides = {
            name: value for name, value in overrides.items() if self.has_robot or name not in ROBOT_FLAGS
        }
        self.main = self.common = resolve_settings(self._model_name, stored, self.main_overrides)
        self.statistics_file: Path | None = overrides.get("action_stats_path")
        self._use_state: bool | None = self.main.history_length > 0
        self.checkpoint = checkpoint  # to load with `main_overrides`
        self.not_for_other_ports: str | None = None  # why
        if not self.has_robot:
            stated = {**stored, **overrides}
            self.common, self._use_state = self._without_a_robot(stated), stated.get("use_state")
            try:
                checkpoint.training.require_settled(self.main, stored, self.main_overrides)
            except SettingsError as error:  # a fine-tune that may not be DROID's, which this port can still serve
                self.not_for_other_ports = f"only the HTTP port serves this checkpoint, because {error}"
                self.checkpoint = replace(checkpoint, training=replace(checkpoint.training, http_only=True))

    @property
    def requires_state(self) -> bool:
        return bool(self._use_state)

    def planned(self, options: HttpOptions) -> list[Cosmos3Settings]:
        try:
            return [self.of(self._settled(geometry)) for geometry in options.planned()]
        except (InvalidInput, SettingsError) as error:
            raise SettingsError(f"--http-sizes: {error}") from None

    def checked(self, geometry: RequestGeometry) -> RequestGeometry:
        """Raises `InvalidInput` for a request that contradicts the robot or the flags."""
        number, own = domain_id(geometry.domain), self.main.domain_name
        if self.has_robot and number != self.main.domain_id:
            raise InvalidInput("domain_name", f"got {geometry.domain!r}, and this server's robot has the domain {own}")
        if self.requires_state and not geometry.has_state:
            raise InvalidInput("state", "missing; need it, as the policy was trained with the robot's state")
        if not is_droid(self.main.robot):
            _check_shape(geometry, self.main.robot)
        return self._settled(geometry)

    def of(self, geometry: RequestGeometry) -> Cosmos3Settings:
        common, size = self.common, (geometry.height, geometry.width)
        if is_droid(common.robot):  # `--robot droid`, which has one image size and one wording
            return common
        if self.has_robot and size == (common.image_height, common.image_width):
            resolution = common.resolution
        elif size in _TIER_768:
            raise InvalidInput("image_size", f"a {geometry.size_text} image is on the tier 768; need another")
        else:
            resolution = common.robot.cameras.resolution or resolution_for(*size)
        robot = replace(common.robot, caption=_CAPTION, cameras=replace(common.robot.cameras, picture_size=size))
        changes = {"robot": robot, "image_height": size[0], "image_width": size[1], "resolution": resolution}
        if not self.has_robot:
            changes |= {"use_state": geometry.has_state, "history_length": int(geometry.has_state)}
            changes |= {"domain_name": geometry.domain or common.domain_name}
        return resolve_settings(self._model_name, {}, common.as_json() | changes)

    def _settled(self, geometry: RequestGeometry) -> RequestGeometry:
        has_state = geometry.has_state if self._use_state is None else self._use_state
        return geometry._replace(domain=None if self.has_robot else geometry.domain, has_state=has_state)

    def _without_a_robot(self, stated: Mapping[str, Any]) -> Cosmos3Settings:
        """NVIDIA's server falls back on plain captions and minmax, which is wrong for its own recipes."""
        if "prompt_format" not in stated:
            need = "pass --prompt-format json (as in NVIDIA's recipes) or plain"
            raise SettingsError(f"--http-port: nothing says how training wrote captions; {need}")
        normalization, width = self._normalization(stated), stated.get("raw_action_dim")
        if width is None:
            if not normalization.statistics:
                raise SettingsError("--raw-action-dim: nothing says how wide an action is; need the number of values")
            width = len(normalization.statistics[0])
        if not 1 <= width <= 256:
            raise SettingsError(f"--raw-action-dim: got {width}, need the number of values in one action")
        robot = RobotSpec(
            name="http",
            domain="0",
            cameras=Cameras((("image",),), None, "pillow", (256, 256)),
            caption=_CAPTION,
            columns=(Column(WHOLE_STATE, width),),
            action_normalization=normalization,
            absolute=stated.get("absolute_actions"),
        )
        sampling = {name: stated.get(name, default) for name, default in _NVIDIA_DEFAULTS.items()}
        sampling["prompt_format"] = stated["prompt_format"]
        return resolve_settings(self._model_name, {}, sampling | {"robot": robot})

    def _normalization(self, stated: Mapping[str, Any]) -> Normalization:
        method, path = stated.get("action_normalization"), self.statistics_file
        if method not in METHODS:
            got = "nothing says how training normalised actions" if method is None else f"got {method!r:.40}"
            raise SettingsError(f"--action-normalization: {got}; need one of {', '.join(METHODS)}")
        if method == "none":
            if path is not None:
                raise SettingsError("--action-stats-path: the normalisation is none; pass --action-normalization")
            return Normalization()
        if path is None:
            raise SettingsError(f"--action-stats-path: missing; {method} needs the training data's statistics")
        try:
            return read_statistics("--action-stats-path", method, read_json(Path(path)), stated.get("raw_action_dim"))
        except InvalidInput as error:
            raise SettingsError(str(error)) from None
        except CheckpointError as error:
            raise SettingsError(f"--action-stats-path: {error}") from None


def _check_shape(geometry: RequestGeometry, robot: RobotSpec) -> None:
    """Clients tile the cameras themselves, so a missing one shows only in the image's shape."""
    height, width = robot.cameras.size
    if not 1 / _SAME_SHAPE < geometry.height / geometry.width * width / height < _SAME_SHAPE:
        need = f"{robot.name} tiles {', '.join(robot.cameras.names)} into {width}x{height}"
        raise InvalidInput("image", f"got an image of {geometry.size_text}; need its shape to be as {need}")


class HttpPolicies:
    """Any thread but the device's may use it."""

    def __init__(self, settings: HttpSettings, geometries: "PolicyGeometries") -> None:
        self.settings, self.geometries = settings, geometries
        self._recent: OrderedDict[RequestGeometry, ServedPolicy] = OrderedDict()
        self._lock = threading.Lock()

    def policy_for(self, request: Request, main: ServedPolicy) -> ServedPolicy | Future[ServedPolicy]:
        """Returns the policy for an HTTP request's geometry, or its future. Other ports' requests get `main`."""
        if isinstance(request, RequestWithGeometry):
            geometry = self.settings.checked(request.geometry)
            return self._cached(geometry) or _MAKER.submit(lambda: self._cached(geometry) or self._make(geometry, main))
        if self.settings.not_for_other_ports:
            raise ServingError("NOT_A_POLICY", self.settings.not_for_other_ports)
        return main

    def check_successor(self, new: HttpSettings) -> None:
        """Refuses a swap that would change what this port's robots rely on."""
        check_same_robot(self.settings.main, new.main)
        check_same_robot(self.settings.common, new.common)
        if self.settings.requires_state != new.requires_state:
            raise SettingsError("use_state would change under running robots; restart")

    def close(self) -> None:
        self._recent.clear()
        self.geometries.close()

    def _cached(self, geometry: RequestGeometry) -> ServedPolicy | None:
        with self._lock:
            if geometry in self._recent:
                self._recent.move_to_end(geometry)
            return self._recent.get(geometry)

    def _make(self, geometry: RequestGeometry, main: ServedPolicy) -> ServedPolicy:
        from evenstep_engines.memory import DoesNotFit

        size = f"{geometry.width}x{geometry.height}{'+state' if geometry.has_state else ''}"
        try:
            settings = self.settings.of(geometry)
            if settings.domain_id >= (domains := self.settings.checkpoint.config.num_embodiment_domains):
                raise InvalidInput("domain_name", f"got {geometry.domain!r}, and the checkpoint has {domains} domains")
            loaded, runner = self.geometries.make(settings)
        except SettingsError as error:
            raise InvalidInput("image_size", f"cannot serve an image of {size}: {error}") from None
        except DoesNotFit as error:
            raise InvalidInput("image_size", f"no engine was built for {size}, and on eager torch {error}") from None
        if runner is None:
            logger.info("HTTP images of %s run on eager torch; --http-sizes builds engines for them", size)
            estimates = Estimates({})
        elif runner is main.loaded.graphs:
            estimates = main.estimates
        else:
            estimates = Estimates(runner.warmup_seconds, timer=runner.timer)
        robot = main.robot if self.settings.has_robot else loaded.policy.robot.spec
        policy = main._replace(loaded=loaded, robot=robot, estimates=estimates, is_eager=runner is None)
        with self._lock:
            self._recent[geometry] = policy
            if len(self._recent) > MAX_GEOMETRIES:
                self._recent.popitem(last=False)
        return policy
