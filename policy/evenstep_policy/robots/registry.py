"""Finds the adapter for a policy's settings. Nothing outside this package names a robot."""

from evenstep_policy.robots.adapter import RobotAdapter
from evenstep_policy.robots.droid import DroidAdapter, DroidPoseAdapter
from evenstep_policy.settings import PolicySettings


def robot_for(settings: PolicySettings) -> RobotAdapter:
    if settings.robot is not None:
        return RobotAdapter(settings.robot, settings)
    return DroidAdapter(settings) if settings.action_space == "joint_pos" else DroidPoseAdapter(settings)
