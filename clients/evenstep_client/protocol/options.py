"""Finds the options that a request states beside its observation, under each name that they go by."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evenstep_client.protocol.messages import GUIDE_NUMBERS, PINNED, POLICY, PREVIOUS, SCHEDULE, InputError

NESTED = "sampling_params"  # where vLLM-Omni's clients put them
# Key: the attribute of `Request`. Second names are those of diffusers and vLLM-Omni.
OPTIONS = {
    "seed": "seed",
    "num_steps": "num_steps",
    "num_inference_steps": "num_steps",
    "guidance": "guidance",
    "guidance_scale": "guidance",
    "shift": "shift",
    "flow_shift": "shift",
    "on_limit": "on_limit",
    **{name: name for name in ("num_samples", "noise", PREVIOUS, SCHEDULE, *GUIDE_NUMBERS)},
    PINNED: PINNED,
    POLICY: POLICY,
}
_ARGUMENTS_ONLY = ("timeout", "return_video")


class Stated(NamedTuple):
    option: str  # an attribute of `Request`
    key: str  # as the client wrote it, for errors
    value: Any  # unchecked


def stated_options(observation: Mapping[str, Any]) -> list[Stated]:
    """Lists the options in a dict, and refuses any that would have no effect there."""
    nested = {} if observation.get(NESTED) is None else observation[NESTED]
    if not isinstance(nested, Mapping):
        raise InputError(NESTED, f"got {type(nested).__name__}, need a dict")
    for key, value in nested.items():
        if key not in OPTIONS and value is not None:
            got = repr(key[:40]) if isinstance(key, str) else f"of type {type(key).__name__}"
            raise InputError(NESTED, f"got the key {got}, need only {', '.join(OPTIONS)}")
    for key in _ARGUMENTS_ONLY:
        if isinstance(value := observation.get(key), int | float | np.number | np.bool_) and value:
            raise InputError(key, "it has no effect in an observation; need it as an argument of PolicyClient.infer")
    return [
        Stated(option, prefix + key, values[key])
        for prefix, values in (("", observation), (f"{NESTED}.", nested))
        for key, option in OPTIONS.items()
        if values.get(key) is not None and not is_observation(key, values[key])
    ]


def is_observation(key: str, value: Any) -> bool:
    """Isaac Lab keeps a group of observations under `policy`, as a dict or as a tensor."""
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "SUO"
    return key == POLICY and (isinstance(value, Mapping) or (getattr(value, "ndim", 0) > 0 and not is_text))
