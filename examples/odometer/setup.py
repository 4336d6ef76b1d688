from setuptools import setup

setup(
    name="odometer",
    version="1.0.0",
    py_modules=["odometer"],
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/odometer"]),
        ("share/odometer", ["package.xml"]),
    ],
    entry_points={"thadam_ros.transforms": ["odometer = odometer:Odometer"]},
)
