"""Cosmos3's domains: each has action weights of its own."""

import re
from typing import Any

from evenstep_policy.errors import InvalidInput

DOMAIN_IDS = {
    "no_action": 0, "av": 1, "camera_pose": 2, "hand_pose": 3, "pusht": 4, "libero": 5, "umi": 6,
    "bridge_orig_lerobot": 7, "droid_lerobot": 8, "robomind-franka": 8, "embodiment_b": 9, "robomind-franka-dual": 12,
    "robomind-ur": 13, "agibotworld": 15, "embodiment_c_gripper": 15, "embodiment_c_gripper_ext": 15, "xdof_yam": 16,
    "molmoact2_yam": 16, "abc_yam": 16, "robotwin": 17, "fractal": 20, "drawanything": 21, "behavior1k_lerobot": 22,
    "maniparena": 23, "robodojo": 17, "geniesim3_g2a": 15, "webhumanaction_body": 24, "so101-molmo-midtrain-15hz": 25,
    "so100-molmo-midtrain-15hz": 26, "so101-bimanual-midtrain-conditional": 27, "geniesim3_g2a_joint": 28,
    "maniparena_mobile": 29, "robocasa": 30, "webhumanaction_hand": 31, "embodiment_b_20260828": 32,
}  # fmt: skip


def domain_id(name: Any) -> int:
    """A fine-tune trains fresh action weights, so it may have used any number."""
    if isinstance(name, str) and (name in DOMAIN_IDS or re.fullmatch("[0-9]{1,4}", name)):
        return DOMAIN_IDS[name] if name in DOMAIN_IDS else int(name)
    raise InvalidInput("domain_name", f"got {name!r:.80}, need a number or one of {', '.join(DOMAIN_IDS)}")
