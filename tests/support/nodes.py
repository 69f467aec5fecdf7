"""More Ray nodes for a `running_cluster`, on this machine's loopback."""

import json
import sys
from contextlib import contextmanager, suppress
from subprocess import PIPE

import psutil

from guiderail.cluster.loopback import LOOPBACK

# As `ray.cluster_utils` adds a node. `ray start` joins no cluster that is kept to loopback.
NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

node = Node(RayParams(**json.loads(sys.argv[1])), head=False)
print("joined", node.node_id, flush=True)
sys.stdin.read()
"""


def head_environment(cluster):
    """It has the token, and keeps Ray on loopback."""
    [head] = [p for p in cluster.processes() if "guiderail.cluster.local.node" in p.cmdline()]
    return head.environ()


@contextmanager
def joined_node(cluster, ports, env=None, **options):
    """The node's process, which also has its `id`, `proxy_url` and `agent_url`."""
    proxy_port, agent_port = next(ports), next(ports)
    own = {
        "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(proxy_port),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(next(ports)),
    }
    options |= {
        "gcs_address": cluster.local.ray_address,
        "node_ip_address": LOOPBACK,
        "resources": {"TPU": 0},  # or Ray may ask the cloud's metadata service
        "object_store_memory": 100 << 20,
        "dashboard_agent_listen_port": agent_port,
        "include_log_monitor": False,
    }
    command = [sys.executable, "-c", NODE, json.dumps(options)]
    variables = head_environment(cluster) | own | (env or {})
    node = psutil.Popen(command, env=variables, stdin=PIPE, stdout=PIPE, text=True)
    try:
        # Two that start at once choose the same names for their sockets.
        node.id = next(line for line in node.stdout if line.startswith("joined ")).split()[1]
        node.proxy_url, node.agent_url = (
            f"http://{LOOPBACK}:{port}" for port in (proxy_port, agent_port)
        )
        yield node
    finally:
        cut_power(node)


def cut_power(node):
    processes = [node, *node.children(recursive=True)] if node.poll() is None else []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    node.wait()
