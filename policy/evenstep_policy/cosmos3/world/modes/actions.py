"""How wide a domain's actions are, and whose units they are in."""

from typing import Any

from numpy.typing import NDArray

from evenstep_policy.cosmos3.world.model import WorldModel
from evenstep_policy.cosmos3.world.task import Task
from evenstep_policy.errors import CheckpointError, InvalidInput, SettingsError
from evenstep_policy.robots.domains import DOMAIN_IDS, domain_id

# The widths of NVIDIA's training data. The first is the default.
_WIDTHS: dict[str, tuple[int, ...]] = {
    "pusht": (2,),
    "drawanything": (3,),
    **dict.fromkeys(("av", "camera_pose"), (9,)),
    "droid_lerobot": (10, 8),  # the published policies have joints and a gripper
    **dict.fromkeys(("umi", "bridge_orig_lerobot", "robomind-franka", "robomind-ur", "fractal"), (10,)),
    "robotwin": (14,),
    **dict.fromkeys(("robomind-franka-dual", "maniparena", "xdof_yam", "molmoact2_yam", "abc_yam"), (20,)),
    "behavior1k_lerobot": (23,),
    **dict.fromkeys(("agibotworld", "embodiment_c_gripper", "embodiment_c_gripper_ext"), (29,)),
    "embodiment_b": (30,),
    "libero": (7, 10, 13),
}
_WITHOUT_DEFAULT = ("libero",)  # each data set chooses how it writes rotations


def action_width(task: Task, domain: str, stated: int) -> int:
    """The `stated` width unless that is 0, or else the plan's, or else the domain's."""
    name = next((name for name, number in DOMAIN_IDS.items() if str(number) == domain), domain)
    known = (stated,) if stated else _WIDTHS.get(name, ())
    if task.actions is None:
        if not stated and (not known or name in _WITHOUT_DEFAULT):
            raise InvalidInput("action_width", f"missing; {domain} has no usual one, so need the values in an action")
        return known[0]
    rows, width = task.actions.shape
    if known and width not in known:
        need, hint = f"rows of {' or '.join(map(str, known))} values", ""
        if not stated:
            need, hint = f"{need} for {domain}", "; state action_width for a fine-tune"
        if rows in known:
            hint = "; it looks transposed"
        raise InvalidInput("actions", f"got shape {task.actions.shape}, need {need}{hint}")
    return int(width)


def robot_defaults(task: Task, model: WorldModel) -> dict[str, Any]:
    """The settings that `robot_units` implies. It refuses a task that is meant for another robot."""
    try:
        robot = model.robot()
    except (CheckpointError, SettingsError) as error:
        raise InvalidInput("robot_units", f"the checkpoint's robot is not known: {error}") from None
    if robot.row_width != robot.spec.width:
        raise InvalidInput("robot_units", "this robot's actions are poses, and a job has no pose to start them from")
    domain, width = robot.spec.domain, robot.spec.width
    if domain_id(asked := task.options.get("domain_name", domain)) != domain_id(domain):
        raise InvalidInput("domain_name", f"got {asked}, but robot_units are those of {domain}")
    if (asked := task.options.get("action_width", width)) != width:
        raise InvalidInput("action_width", f"got {asked}, but {robot.spec.name} has {width} values in robot_units")
    return {"domain_name": domain, "action_width": width, "fps": robot.settings.conditioning_fps}


def to_model(task: Task, model: WorldModel, actions: NDArray[Any]) -> NDArray[Any]:
    return model.robot().model_rows(actions) if task.options.get("robot_units") else actions


def to_caller(task: Task, model: WorldModel, rows: NDArray[Any]) -> NDArray[Any]:
    return model.robot().actions(rows, None) if task.options.get("robot_units") else rows
