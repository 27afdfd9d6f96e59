"""The node's parameters, from ROS's flat names such as `cameras.wrist`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from evenstep_client import PolicyClient

_ROS_OWN = ("use_sim_time", "start_type_description_service", "qos_overrides")
_GROUPS = ("cameras", "columns")
_MAY_BE_ZERO = ("blend_ticks", "replan_ticks", "jpeg_quality", "diagnostics_period_s")
_ON_LIMIT = ("report", "clamp", "refuse")


@dataclass(frozen=True)
class Parameters:
    """An empty string or a zero turns an option off, since a ROS parameter cannot be None."""

    address: tuple[str, ...] = ("127.0.0.1:50051",)
    timeout_s: float = 5.0
    token_file: str = ""  # never the token itself: any node can read a parameter
    tls: bool = False
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""
    tls_server_name: str = ""
    policy: str = ""  # the server's default
    pinned_policy_id: str = ""
    jpeg_quality: int = 0
    robot_id: str = ""
    task: str = ""
    on_limit: str = ""  # the server's own
    blend_ticks: int = 4
    replan_ticks: int = 0
    commit: bool = False
    guide: bool = False
    lookahead_s: float = 0.4
    max_input_age_s: float = 0.3
    max_input_skew_s: float = 0.1
    max_wait_s: float = 5.0
    diagnostics_period_s: float = 1.0
    joint_state_topics: tuple[str, ...] = ("joint_states",)
    cameras: Mapping[str, str] = field(default_factory=dict)  # the server's name: topic
    columns: Mapping[str, Any] = field(default_factory=dict)  # "NAME.KEY": value; checked against the server's robot

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Parameters":
        defaults = {each.name: each.default for each in fields(cls) if each.name not in _GROUPS}
        values: dict[str, Any] = {group: {} for group in _GROUPS}
        for name, value in given.items():
            head, _, rest = name.partition(".")
            if head in _GROUPS and rest:
                values[head][rest] = typed(name, value, "") if head == "cameras" else value
            elif name in defaults:
                values[name] = typed(name, value, defaults[name])
            elif name == "token":
                raise ValueError("token: any node could read it here; set EVENSTEP_TOKEN, or name a token_file")
            elif head not in _ROS_OWN:
                near = "".join(f"; did you mean {each}?" for each in get_close_matches(name, defaults, 1))
                raise ValueError(f"{name}: there is no such parameter{near}")
        if values.get("on_limit", "") not in ("", *_ON_LIMIT):
            raise ValueError(f"on_limit: got {values['on_limit']!r}, need one of {', '.join(_ON_LIMIT)}")
        return cls(**values)

    def client(self) -> PolicyClient:
        token = os.environ.get("EVENSTEP_TOKEN")
        if self.token_file:
            token = Path(self.token_file).expanduser().read_text(encoding="utf-8-sig").strip()
        return PolicyClient(
            self.address,
            policy=self.policy or None,
            timeout=self.timeout_s,
            jpeg_quality=self.jpeg_quality or None,
            token=token or None,
            tls=self.tls,
            tls_ca=self.tls_ca or None,
            tls_cert=self.tls_cert or None,
            tls_key=self.tls_key or None,
            tls_server_name=self.tls_server_name or None,
        )


def typed(name: str, value: Any, like: Any) -> Any:
    """`value` in the type of `like`. YAML makes 1 of a typed "1", and one name stands for a list of it."""
    if isinstance(like, tuple):
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not names or not all(isinstance(n, str) and n for n in names):
            raise ValueError(f"{name}: got {value!r}, need a list of names")
        return tuple(names)
    if name in ("robot_id", "policy") and type(value) is int:
        return str(value)
    if type(value) is not type(like) and (type(value), type(like)) != (int, float):
        need = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}[type(like)]
        raise ValueError(f"{name}: got {value!r}, need {need}")
    if type(like) in (int, float) and not (0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO)):
        raise ValueError(f"{name}: got {value!r}, need a number {'from' if name in _MAY_BE_ZERO else 'above'} 0")
    return type(like)(value)
