from setuptools import setup

PACKAGE = "evenstep_ros"

setup(
    name=PACKAGE,
    version="0.2.0",
    description="Drives a ROS 2 robot from an evenstep server",
    packages=[PACKAGE],
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{PACKAGE}"]),
        (f"share/{PACKAGE}", ["package.xml"]),
        (f"share/{PACKAGE}/launch", ["launch/policy.launch.xml"]),
        (f"share/{PACKAGE}/config", ["config/controllers.yaml", "config/droid.yaml"]),
    ],
    entry_points={"console_scripts": [f"policy_node = {PACKAGE}.node:main"]},
)
