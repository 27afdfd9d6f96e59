"""Plans that come as objects: those of NVIDIA's model cards, of vLLM-Omni's replies, and the result of `infer`."""

from collections.abc import Mapping
from typing import Any

from evenstep_client.protocol.droid import row_layout
from evenstep_client.protocol.images import numeric_array
from evenstep_client.protocol.messages import InputError

_ROWS_KEYS = ("action_chunks", "data", "actions")
# key in the object: the argument that it stands for
_STATED = {
    "prompt": "prompt",
    "domain_name": "domain_name",
    "view_point": "view",
    "fps": "fps",
    "image_size": "resolution",
    "action_chunk_size": "action_chunk_size",
    "raw_action_dim": "action_width",
}


def plan_arguments(plan: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `actions` as rows, and whatever else the object says about them."""
    if len(keys := [key for key in _ROWS_KEYS if key in plan]) != 1:
        got = f"got an object with the keys {list(plan)!r:.120}"
        raise InputError("actions", f"{got}, need exactly one of {', '.join(_ROWS_KEYS)}, or a list of rows")
    rows = numeric_array(f"actions.{keys[0]}", plan[keys[0]], "numbers, with as many in every row")
    stated = {name: plan[key] for key, name in _STATED.items() if plan.get(key) is not None}
    if keys == ["action_chunks"]:
        if rows.ndim != 3 or plan.get("num_chunks", len(rows)) != len(rows) or not rows.size:
            raise InputError("actions.action_chunks", f"got shape {rows.shape}, need [num_chunks, rows, values]")
        return {"action_chunk_size": rows.shape[1], **stated, "actions": rows.reshape(-1, rows.shape[2])}
    if keys == ["data"]:
        return stated | {"actions": _shaped(rows, plan.get("shape", rows.shape))}
    if row_layout(str(plan.get("action_space"))).quaternion:
        raise InputError("actions", "got poses from `infer`, need joint positions or rows in the model's own units")
    if "action_space" in plan:  # from `infer`
        stated = {"robot_units": True, "fps": plan.get("rate_hz")} | stated
    return stated | {"actions": rows}


def _shaped(data: Any, shape: Any) -> Any:
    sides = numeric_array("actions.shape", shape, "[rows, values]")
    fits = sides.ndim == 1 and sides.dtype.kind in "iu" and len(sides) in (2, 3) and sides.min() > 0
    if not fits or data.size != sides.prod(dtype=float) or data.shape not in ((data.size,), tuple(sides)):
        raise InputError("actions.shape", f"got {shape!r:.60}, need the [rows, values] of data, which is {data.shape}")
    shaped = data.reshape(sides)
    return shaped[0] if shaped.ndim == 3 and len(shaped) == 1 else shaped  # a batch of one
