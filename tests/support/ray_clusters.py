"""Ray clusters of a test's own, on loopback, started the way launch/ray.sh starts them."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.runs import environment

ROOT = Path(__file__).parents[2]
_HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # which Ray's fake provider expects
_NODE = """
import os, pathlib, signal, sys
from rlcore.compat.ray_start import node_settings, starting_node

home, address, cpus = sys.argv[1:]
os.environ.update(node_settings())
with starting_node(pathlib.Path(home)):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    settings = {"gcs_address": address, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    node = Node(RayParams(num_cpus=int(cpus), num_gpus=0, **ports, **settings), head=False, spawn_reaper=False)
print("Ray runtime started")
signal.pause()
"""


class RayCluster:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address, self.folder, self.nodes = f"127.0.0.1:{self.port}", folder, []
        self.variables = {name: value for name, value in environment().items() if name != "CUDA_VISIBLE_DEVICES"} | {
            "PYTHONPATH": str(ROOT),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def start_head(self, *arguments, **variables):
        words = ["--head", f"--port={self.port}", "--include-dashboard=false", "--block", "--disable-usage-stats"]
        words += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0", *arguments]
        words += ["--dashboard-agent-listen-port=0", "--object-store-memory=100000000"]
        self._start(["-m", "rlcore.compat.ray_start"], words, **variables)

    def start_autoscaling_head(self, version, node_resources):
        """Ray's real autoscaler, whose fake provider starts each node as further processes here."""
        types = {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": node_resources | {"object_store_memory": 10**8},
                "node_config": {},
                "max_workers": 2,
            },
        }
        # By its own type, fake_multinode, version 2 would look for a file that Ray's wheel lacks.
        fake = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        provider = {"type": "external", "module": fake, "gcs_address": self.address, "use_node_id_as_ip": True}
        provider |= {
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": version == 2,
        }
        config = {"cluster_name": "test", "max_workers": 2, "provider": provider, "available_node_types": types}
        config |= {"head_node_type": "ray.head.default", "idle_timeout_minutes": 60, "upscaling_speed": 1.0, "auth": {}}
        config |= {"file_mounts": {}, "cluster_synced_files": [], "initialization_commands": [], "setup_commands": []}
        config |= {f"{kind}_{what}_commands": [] for kind in ("head", "worker") for what in ("setup", "start_ray")}
        (file := self.folder / "autoscaling.yaml").write_text(json.dumps(config))
        variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        if version == 2:
            variables |= {"RAY_enable_autoscaler_v2": "1", "RAY_NODE_TYPE_NAME": "ray.head.default"}
            variables |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], _HEAD_ID)
        self.start_head("--num-cpus=1", f"--autoscaling-config={file}", **variables)

    def add_node(self, cpus, **variables):
        """The way `ray.cluster_utils` does: `ray start` refuses to join a cluster that is kept on loopback."""
        self._start(["-c", _NODE], [self.address, str(cpus)], **variables)

    def run(self, function, *arguments, **variables):
        """Calls a function of a test's module in a new process on the head's machine. Returns what it prints."""
        module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
        program = f"from {module} import {function.__name__} as call; call(*{(self.address, *arguments)!r})"
        words = [sys.executable, "-c", program]
        result = subprocess.run(words, env=self.variables | variables, capture_output=True, text=True, timeout=500)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def _start(self, program, arguments, **variables):
        (home := self.folder / f"node{len(self.nodes)}").mkdir()
        words = [sys.executable, "-u", *program, home, *arguments]
        with (home / "output").open("w") as output:
            node = subprocess.Popen(
                words, env=self.variables | variables, stdout=output, stderr=output, start_new_session=True
            )
        self.nodes.append(node)
        while "Ray runtime started" not in (text := (home / "output").read_text()):
            assert node.poll() is None, text
            time.sleep(0.2)


@contextmanager
def ray_cluster(folder):
    cluster, temporary = RayCluster(folder), tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    cluster.variables["RAY_TMPDIR"] = temporary.name  # or its head would become the machine's `ray.address=auto`
    try:
        yield cluster
    finally:
        for node in cluster.nodes:
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)
            node.wait()
        temporary.cleanup()
