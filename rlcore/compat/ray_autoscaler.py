"""What a cluster's autoscaler is doing. Ray has no public call for that, and its two versions report differently.

Neither tells which types of node it could start. Only asking for a device shows whether it has one.
"""

import json
import time
from typing import Any

_FIRST_REPORT_SECONDS = 15  # version 1 reports every 5 seconds, and not at all after `ray start --no-monitor`


def cluster_can_grow(*, waits_for_report: bool) -> bool:
    """An autoscaler or KubeRay has started its nodes, and gave each a type. `ray start` by hand gives none."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if any(node.ray_node_type_name for node in _status().cluster_resource_state.node_states):
        return True
    deadline = time.monotonic() + _FIRST_REPORT_SECONDS * (waits_for_report and not is_autoscaler_v2(True))
    while not (types := _report_of_version_1().get("node_type_mapping")) and time.monotonic() < deadline:
        time.sleep(0.2)
    return any(name != f"node_{node}" for node, name in (types or {}).items())  # what it calls a node without a type


def is_starting_nodes() -> bool:
    state, report = _status().autoscaling_state, _report_of_version_1()
    launches = any(report.get("pending_launches", {}).values())
    return bool(state.pending_instance_requests or state.pending_instances or launches or report.get("pending_nodes"))


def _status() -> Any:
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=60)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]  # generated


def _report_of_version_1() -> dict[str, Any]:
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.experimental.internal_kv import _internal_kv_get

    return json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report") or {}
