<launch>
  <arg name="parameters" default="$(find-pkg-share evenstep_ros)/config/droid.yaml" description="The robot's topics and joints"/>
  <arg name="controllers" default="$(find-pkg-share evenstep_ros)/config/controllers.yaml" description="ros2_control's controllers"/>
  <arg name="controller_names" default="arm_controller gripper_controller" description="Those of them to start"/>
  <arg name="start_controllers" default="true" description="False if your robot's own launch file starts them"/>
  <arg name="use_sim_time" default="false"/>

  <node pkg="evenstep_ros" exec="policy_node" name="evenstep" output="screen">
    <param name="use_sim_time" value="$(var use_sim_time)"/>
    <param from="$(var parameters)"/>
  </node>
  <node pkg="controller_manager" exec="spawner" args="$(var controller_names) --param-file $(var controllers)" output="screen" if="$(var start_controllers)"/>
</launch>
