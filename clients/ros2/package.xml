<?xml version="1.0"?>
<package format="3">
  <name>evenstep_ros</name>
  <version>0.2.0</version>
  <description>Drives a ROS 2 robot from an evenstep server</description>
  <maintainer email="maintainers@example.invalid">The evenstep maintainers</maintainer>
  <license>Unspecified</license>

  <!-- docs/ros2.md installs evenstep_client with pip, and an OpenCV that suits its numpy. -->
  <exec_depend>control_msgs</exec_depend>
  <exec_depend>controller_manager</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>forward_command_controller</exec_depend>
  <exec_depend>joint_trajectory_controller</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>trajectory_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
