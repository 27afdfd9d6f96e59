"""The flags of NVIDIA's HTTP protocol, and the settings of a request that comes through it. No torch is imported."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evenstep_policy.cosmos3.settings import Cosmos3Settings, resolution_for, resolve_settings
from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.json_files import read_json
from evenstep_policy.robots.base import WHOLE_STATE, Cameras, Caption, Column, RobotSpec
from evenstep_policy.robots.built_in import is_droid
from evenstep_policy.robots.choice import ROBOT_FLAGS
from evenstep_policy.robots.domains import domain_id
from evenstep_policy.robots.normalization import METHODS, Normalization, read_statistics
from evenstep_policy.values import setting

if TYPE_CHECKING:
    from evenstep_policy.checkpoint import Checkpoint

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
_SIZE = re.compile(r"([0-9]{1,4})x([0-9]{1,4})(\+state)?")


class RequestGeometry(NamedTuple):
    """All that a request decides about the policy that answers it."""

    height: int  # of the image, once it is resized to `image_size`
    width: int
    domain: str | None = None  # None where only the geometry matters
    has_state: bool = False

    @property
    def size_text(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class HttpOptions:
    http_port: int | None = setting(None, "Also serve NVIDIA's HTTP protocol (LIBERO, RoboCasa); 0 picks a free port.")
    http_sizes: str | None = setting(
        None, "HTTP image sizes to build engines for, as WIDTHxHEIGHT, such as '512x256 512x256+state'."
    )
    http_400_on_error: bool = setting(False, "Answer failed HTTP inferences with status 400 rather than 200.")

    def __post_init__(self) -> None:
        if not 0 <= (self.http_port or 0) <= 65535:
            raise SettingsError(f"--http-port: got {self.http_port}, need 0 to 65535")
        self.planned()

    def planned(self) -> list[RequestGeometry]:
        geometries = []
        for word in (self.http_sizes or "").replace(",", " ").split():
            if not (match := _SIZE.fullmatch(word.lower())):
                raise SettingsError(f"--http-sizes: got {word!r:.40}, need WIDTHxHEIGHT or WIDTHxHEIGHT+state")
            geometries.append(RequestGeometry(int(match[2]), int(match[1]), has_state=bool(match[3])))
        return geometries


NO_HTTP = HttpOptions()


class HttpSettings:
    """With a robot, its description decides. Without, each request does, and the other ports stay DROID's."""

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
