"""Real ROS nodes on loopback: one in this process that plays the robot, and capture nodes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import Trigger

from support import eventually, shared_memory
from support.pipelines import save
from thadam_ros.ros.shm_ports import taking_over_ports
from thadam_ros.ros.take import message_class


def qos(reliable=True, latched=False, depth=1000):
    return QoSProfile(
        depth=depth,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
    )


class Robot:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.processes = []
        self.context = rclpy.Context()
        rclpy.init(args=[], context=self.context, signal_handler_options=SignalHandlerOptions.NO)
        # What a killed process has left could hang any of ours.
        with taking_over_ports() if shared_memory.is_private() else nullcontext():
            self.node = rclpy.create_node("robot", context=self.context)
        self.executor = SingleThreadedExecutor(context=self.context)
        self.executor.add_node(self.node)
        self._clients = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        print(self.log())
        self.executor.shutdown()
        self.node.destroy_node()
        rclpy.shutdown(context=self.context)

    def spawn(self, *command, **options):
        with (self.folder / "log").open("a") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True, **options}
            self.processes.append(subprocess.Popen(list(map(str, command)), **options))
        return self.processes[-1]

    def log(self):
        return (self.folder / "log").read_text() if self.processes else ""

    def capture(self, config=None, **parameters):
        if config is not None:
            parameters["config"] = save(self.folder / "capture.yaml", config)
        repair = {} if shared_memory.is_private() else {"fastdds_repair": False}
        pairs = ({"data_dir": self.data} | repair | parameters).items()
        arguments = [word for name, value in pairs for word in ("-p", f"{name}:={value}")]
        return self.spawn(sys.executable, "-m", "thadam_ros.ros", "--ros-args", *arguments)

    def stop(self, process, how=signal.SIGINT):
        process.send_signal(how)
        return process.wait(30)

    def publisher(self, kind, topic, subscribers=1, **profile):
        kind = message_class(kind) if isinstance(kind, str) else kind
        publisher = self.node.create_publisher(kind, topic, qos(**profile))
        if subscribers:
            self.matched(publisher, subscribers)
        return publisher

    def matched(self, publisher, subscribers=1):
        eventually(lambda: publisher.get_subscription_count() >= subscribers)
        time.sleep(0.5)  # The other side of the match may complete a little later.

    def listen(self, kind, topic, **profile):
        heard = []
        self.node.create_subscription(kind, topic, heard.append, qos(**profile))
        return heard

    def until(self, check):
        return eventually(lambda: self.executor.spin_once(timeout_sec=0.02) or check())

    def call(self, service):
        """Messages from a publisher that has been heard before have had time to arrive."""
        if service not in self._clients:
            self._clients[service] = self.node.create_client(Trigger, f"/thadam_capture/{service}")
        assert self._clients[service].wait_for_service(30)
        time.sleep(0.3)
        reply = self._clients[service].call_async(Trigger.Request())
        self.until(reply.done)
        return reply.result()
