"""Which of the command's environment variables the ranks of a joined cluster get.

They inherit the environment of their node's `ray start`, so `NCCL_DEBUG=INFO rlcore train ...` would not reach them.
"""

import os
import re
from typing import NamedTuple

_OF_THE_RANKS_LIBRARIES = re.compile(
    r"(NCCL|GLOO|VLLM|NVTE|TORCH_NCCL|TORCH_DISTRIBUTED|TORCH_CPP|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUBLAS|CUDNN|FI|UCX)_.+"
    r"|PYTORCH_(\w+_)?ALLOC_CONF|TORCH_LOGS|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)"
)
# These identify one machine or one process, or describe what the command's machine has installed.
_OF_ONE_NODE = re.compile(r"VLLM_(HOST_IP|LOOPBACK_IP|PORT|DP_\w+)|NCCL_(HOSTID|COMM_ID)|\w+_(VERSION|HOME|ROOT)")
_SECRET = re.compile(r"(^|_)(KEYS?|TOKEN|SECRETS?|PASSWORD|CREDENTIALS?)(_|$)")
# These name a node's devices or files. Most clusters have the same on every node, but a node knows its own best.
_MAY_DIFFER_BY_NODE = re.compile(r"\w+_(IFNAME|IFACE|HCA|GID_INDEX|DEVICES|THREADS_BIND|PATH|DIR|FILE)|VLLM_\w+_ROOT")


class Forwarded(NamedTuple):
    overrides: dict[str, str]
    defaults: dict[str, str]  # for the nodes that do not set them


def forwarded_variables() -> Forwarded:
    forwarded = Forwarded({}, {})
    for name, value in os.environ.items():
        if _OF_THE_RANKS_LIBRARIES.fullmatch(name) and not _SECRET.search(name):
            if _MAY_DIFFER_BY_NODE.fullmatch(name):
                forwarded.defaults[name] = value
            elif not _OF_ONE_NODE.fullmatch(name):
                forwarded.overrides[name] = value
    return forwarded
