"""How requests are served, as opposed to what answers them. Importing this does not import torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES
from evenstep_policy.errors import SettingsError
from evenstep_policy.settings import MAX_SEED
from evenstep_policy.values import setting

_MIN_RECORD_BYTES = 2**20
_SIZE = re.compile(r"([0-9]{1,4})x([0-9]{1,4})(\+state)?")
LIMITS_HELP = "panda, fr3, none, or a JSON file of limits by column. Default: the robot's own, and panda for DROID."
GUARDRAIL_CHOICES = "cosmos, none, or your own as MODULE:CLASS"


@dataclass(frozen=True)
class ServingOptions:
    seed: int | None = setting(None, "Seeds the sequence of seeds for requests that bring none. Default: random.")
    deterministic_seed: bool = setting(False, "Give every request that brings no seed --seed itself, or 0.")
    max_queued_requests: int = setting(128, "Most requests waiting or running; more are refused with QUEUE_FULL.")
    max_queued_bytes: int = setting(2**30, "Most memory that requests may hold while they wait or run.")
    max_message_bytes: int = setting(MAX_MESSAGE_BYTES, "The largest message that a client may send.")
    limits: str | None = setting(None, LIMITS_HELP)
    on_limit: str = setting("report", "For a chunk beyond the limits: report, clamp or refuse.")
    record: Path | None = setting(None, "Record requests and replies, with their images and prompts, in this folder.")
    record_max_bytes: int = setting(10 * 2**30, "Most that --record may keep; the oldest files are deleted.")
    decode_video: bool = setting(False, "Add the predicted video to each OpenPI reply, which makes it far slower.")

    def __post_init__(self) -> None:
        if self.seed is not None and not 0 <= self.seed <= MAX_SEED:
            raise SettingsError(f"--seed: got {self.seed}, need 0 to {MAX_SEED}")
        if min(self.max_queued_requests, self.max_queued_bytes) < 1:
            raise SettingsError("--max-queued-requests and --max-queued-bytes must be at least 1")
        if not 1 <= self.max_message_bytes <= MAX_MESSAGE_BYTES:
            raise SettingsError(f"--max-message-bytes: got {self.max_message_bytes}, need 1 to {MAX_MESSAGE_BYTES}")
        if self.record_max_bytes < _MIN_RECORD_BYTES:
            raise SettingsError(f"--record-max-bytes: got {self.record_max_bytes}, need at least {_MIN_RECORD_BYTES}")
        if self.on_limit not in ("report", "clamp", "refuse"):
            raise SettingsError(f"--on-limit: got {self.on_limit!r}, need report, clamp or refuse")
        if self.on_limit != "report" and (self.limits or "").lower() == "none":
            raise SettingsError(f"--on-limit {self.on_limit} needs limits to check, and --limits is none")


@dataclass(frozen=True)
class WorldSizes:
    geometries: str | None = setting(
        None, "World-model sizes to build engines for, such as 'video:832x480x189 image:640x640'."
    )
    max_pixels: int = setting(2**20, "Most pixels in a frame that the world model generates.")
    max_frames: int = setting(401, "Most frames in a video that the world model reads or generates.")

    def __post_init__(self) -> None:
        if min(self.max_pixels, self.max_frames) < 1:
            raise SettingsError("--max-pixels and --max-frames must be at least 1")


@dataclass(frozen=True)
class WorldOptions(WorldSizes):
    world_model: bool = setting(False, "Also serve WorldModelService. Needs --guardrail. Not with --replicas.")
    guardrail: str | None = setting(None, f"What checks the world model's prompts and frames: {GUARDRAIL_CHOICES}.")
    unplanned_geometries: bool = setting(True, "Run other sizes than --geometries on eager torch, rather than refuse.")
    max_queued_jobs: int = setting(4, "Most world-model jobs waiting, running or being read; more get QUEUE_FULL.")
    jobs_may_delay_robots: bool = setting(False, "Run world-model jobs even if one pass outlasts robots' deadlines.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.world_model and not self.guardrail:
            raise SettingsError(f"--world-model needs --guardrail: {GUARDRAIL_CHOICES}")
        if not self.world_model and (self.guardrail or self.geometries):
            raise SettingsError("--guardrail and --geometries are for the world model; add --world-model")
        if self.max_queued_jobs < 1:
            raise SettingsError("--max-queued-jobs must be at least 1")


NO_WORLD = WorldOptions()


class RequestGeometry(NamedTuple):
    """All that an HTTP request decides about the policy that answers it."""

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


@dataclass(frozen=True)
class Listening:
    host: str = setting("127.0.0.1", "The address of every port; 0.0.0.0 for every interface.")
    grpc_port: int = setting(50051, "For the gRPC API and its health; 0 picks a free port.")
    openpi_port: int = setting(8000, "For OpenPI's websocket and /healthz; 0 picks a free port.")
    metrics_port: int = setting(9464, "For /metrics, /livez and /readyz; 0 picks a free port.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "host", self.host.strip("[]"))
        for name in ("grpc", "openpi", "metrics"):
            if not 0 <= (port := getattr(self, f"{name}_port")) <= 65535:
                raise SettingsError(f"--{name}-port: got {port}, need 0 to 65535")
