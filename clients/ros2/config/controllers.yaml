# ros2_control's controllers for droid.yaml, which the launch file starts. Copy this file and put in your own joints.
arm_controller:
  ros__parameters:
    type: joint_trajectory_controller/JointTrajectoryController
    joints: [panda_joint1, panda_joint2, panda_joint3, panda_joint4, panda_joint5, panda_joint6, panda_joint7]
    command_interfaces: [position]
    state_interfaces: [position, velocity]
    # The node replaces the trajectory at every tick. By default each would start again from the measured state, which
    # trails the last command, and the arm would judder.
    interpolate_from_desired_state: true
    open_loop_control: true  # Humble's name for it. Jazzy warns of it, so delete this line on anything later.

gripper_controller:
  ros__parameters:
    type: forward_command_controller/ForwardCommandController
    joints: [panda_finger_joint1]
    interface_name: position
