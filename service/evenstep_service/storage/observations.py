"""Observations on disk: recordings, or JSON objects with the client's keys, whose images are relative file names."""

import logging
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from evenstep_client.protocol.droid import usual_key
from evenstep_client.protocol.images import decode_image
from evenstep_client.protocol.messages import COMMITTED, IMAGE, InputError, image_key, name_of, state_key
from evenstep_client.protocol.openpi import is_depth, request_from_dict
from evenstep_client.protocol.proto import request_from_proto
from evenstep_client.v1.policy_pb2 import InferRequest
from evenstep_engines.options import CalibrationSample
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.observation import Observation
from evenstep_service.config.source import PolicySource
from evenstep_service.messages import observation_of
from evenstep_service.observability.terminal import one_line
from evenstep_service.storage.datasets.files import is_dataset
from evenstep_service.storage.recording.reading import SUFFIX, open_recordings, sample_evenly
from evenstep_service.storage.user_files import read_bytes, read_json_object, visible_files

FORMAT_VERSION = 1  # a file without "version" is version 1
logger = logging.getLogger(__name__)
MAX_RECORDED_SAMPLES = 64
_IMAGE_PREFIXES = ("observation/image", "observation/wrist_image", "observation/exterior_image", "observation.image")


def read_observation(path: Path) -> dict[str, Any]:
    """The dict that `PolicyClient.infer` takes, with the images decoded."""
    observation = read_json_object(path, "observation", "prompt")
    if (version := observation.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InvalidInput(str(path), f"got version {version!r:.40}, need {FORMAT_VERSION} or a newer evenstep")
    for key, value in observation.items():
        if key.startswith(_IMAGE_PREFIXES) and isinstance(value, str):
            # A file written on Windows separates folders with backslashes.
            file = path.parent / value.replace("\\", "/")
            try:
                observation[key] = read_image(key, file)
            except InvalidInput:
                if not is_depth(key):
                    raise
                observation[key] = None
    return observation


def read_image(key: str, path: Path) -> NDArray[Any]:
    """uint8 RGB [H, W, 3]."""
    try:
        return decode_image(key, read_bytes(key, path))
    except InputError as error:
        raise InvalidInput(key, f"{path}: {error.problem}") from None


def as_request(observation: Observation) -> dict[str, Any]:
    """The dict with which a client would send it."""
    request = {"prompt": observation.prompt, IMAGE: observation.image, COMMITTED: observation.committed_actions}
    request["committed_action_space"] = observation.committed_action_space
    request |= {image_key(name): view for name, view in observation.images.items()}
    return request | {state_key(name): rows for name, rows in observation.state.items()}


def read_calibration(path: Path, source: PolicySource | None = None, flag: str = "calibration") -> list[Observation]:
    """Every JSON file in the folder, then an even sample of its recordings. `path` may also be one recording.

    Of a LeRobot dataset it takes an even sample too, for the robot of `source`. Errors begin with `flag`.
    """
    try:
        if source is not None and is_dataset(path):
            from evenstep_service.storage.datasets.moments import sample_dataset

            return sample_dataset(path, source, MAX_RECORDED_SAMPLES)
        files = [path] if path.is_file() else visible_files(path, ".json", SUFFIX)
        if not files:
            need = "observations as `evenstep infer` reads, or recordings"
            raise SettingsError(f"{path} holds no .json file and no {SUFFIX} file; need {need}")
        recordings = [file for file in files if file == path or file.suffix.lower() == SUFFIX]
        samples = [_sample(file, str(file)) for file in files if file not in recordings]
        if not (samples := samples + _recorded(recordings)):
            raise SettingsError(f"{path} holds no readable request")
        return samples
    except SettingsError as error:
        raise SettingsError(f"{flag}: {error}") from None


def _recorded(files: list[Path]) -> list[Observation]:
    recordings = open_recordings(files)
    chosen = sample_evenly(recordings, MAX_RECORDED_SAMPLES)
    for problem in filter(None, (recording.problem for recording in recordings)):
        logger.warning("%s", one_line(problem))
    return [_sample(record.request, f"{file}, request {record.request_id}") for file, record in chosen]


def _sample(kept: Path | InferRequest, origin: str) -> Observation:
    try:
        request = request_from_dict(read_observation(kept)) if isinstance(kept, Path) else request_from_proto(kept)
        keys = [usual_key(key, request.images) for key in (*request.images, *request.state)]
        names = tuple(name_of(key) for key in keys if key.startswith("observation/"))
        return CalibrationSample(**vars(observation_of(request)), origin=origin, openpi_names=names)
    except (InputError, InvalidInput) as error:
        raise SettingsError(f"{origin}: {str(error).removeprefix(f'{origin}: ')}") from None
