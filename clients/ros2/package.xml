<?xml version="1.0"?>
<package format="3">
  <name>evenstep_ros</name>
  <version>0.2.0</version>
  <description>Drives a ROS 2 robot from an evenstep server</description>
  <maintainer email="maintainers@example.invalid">The evenstep maintainers</maintainer>
  <license>Unspecified</license>

  <!-- evenstep_client has no rosdep key. docs/ros2.md says how to install it. -->
  <exec_depend>diagnostic_msgs</exec_depend>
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
