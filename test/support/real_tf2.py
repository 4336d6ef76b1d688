"""Looks transforms up with Debian's tf2. Debian's own Python runs it, on JSON from stdin."""

import json
import sys

import rospy
import tf2_py
from geometry_msgs.msg import TransformStamped

request = json.load(sys.stdin)
buffer = tf2_py.BufferCore(rospy.Duration(10**6))
for stamp, parent, child, pose, is_static in request["transforms"]:
    made = TransformStamped(child_frame_id=child)
    made.header.stamp = rospy.Time(*divmod(stamp, 10**9))
    made.header.frame_id = parent
    translation, rotation = made.transform.translation, made.transform.rotation
    translation.x, translation.y, translation.z, rotation.x, rotation.y, rotation.z, rotation.w = (
        pose
    )
    (buffer.set_transform_static if is_static else buffer.set_transform)(made, "test")

answers = []
for target, frame, time in request["lookups"]:
    try:
        found = buffer.lookup_transform_core(
            target, frame, rospy.Time(*divmod(time, 10**9))
        ).transform
        translation, rotation = found.translation, found.rotation
        answers.append(
            [
                translation.x,
                translation.y,
                translation.z,
                rotation.x,
                rotation.y,
                rotation.z,
                rotation.w,
            ]
        )
    except tf2_py.ExtrapolationException:
        answers.append("extrapolation")
    except tf2_py.ConnectivityException:
        answers.append("not_connected")
json.dump(answers, sys.stdout)
