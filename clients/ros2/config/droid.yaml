# A Franka Panda under a DROID policy. Copy this file and put in your own topics; docs/ros2.md has every parameter.
/**:
  ros__parameters:
    address: "127.0.0.1:50051"
    # The names on the left are the server's. A topic that ends in /compressed carries CompressedImage.
    cameras:
      wrist_image_left: /wrist_camera/image_raw
      exterior_image_1_left: /exterior_camera_1/image_raw
      exterior_image_2_left: /exterior_camera_2/image_raw
    joint_state_topics: [/joint_states]
    columns:
      joint_position:
        joints: [panda_joint1, panda_joint2, panda_joint3, panda_joint4, panda_joint5, panda_joint6, panda_joint7]
        trajectory_topic: /arm_controller/joint_trajectory
      gripper_position:
        joints: [panda_finger_joint1]
        range: [0.04, 0.0]  # the joint's position at 0 (DROID's open) and at 1 (closed)
        position_topic: /gripper_controller/commands
        # For a gripper controller that takes an action, put one of these in place of position_topic:
        #   parallel_gripper_action: /gripper_controller/gripper_cmd
        #   gripper_action: /gripper_controller/gripper_cmd  # with a line such as max_effort: 20.0
