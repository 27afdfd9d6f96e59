"""Finds the adapter for a policy's settings. Nothing outside this package names a robot."""

from evenstep_policy.robots.adapter import RobotAdapter
from evenstep_policy.robots.droid import DroidAdapter, DroidPoseAdapter
from evenstep_policy.settings import PolicySettings

_ADAPTERS = {"joint_pos": DroidAdapter, "midtrain": DroidPoseAdapter}  # by action space


def robot_for(settings: PolicySettings) -> RobotAdapter:
    return _ADAPTERS.get(settings.action_space, RobotAdapter)(settings)
