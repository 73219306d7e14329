"""torchrun for one node, listening on loopback only: `python -m rlcore.cluster.torchrun [torchrun's options] ...`.

torchrun's own store listens on every address, even with `--standalone --local-addr=127.0.0.1`, and asks for no
password. But a static rendezvous shares a store that its process already has on that port, so one is opened first.
"""

import os
import sys
import uuid

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from rlcore.cluster import network


def main(arguments: list[str]) -> None:
    for variable in network.INTERFACE_VARIABLES:  # a cluster often sets them for all its jobs
        os.environ.pop(variable, None)
    network.use_network_of(network.LOOPBACK)
    store = network.store_on(network.LOOPBACK)
    meeting = [f"--master-addr={network.LOOPBACK}", f"--master-port={store.port}", f"--local-addr={network.LOOPBACK}"]
    try:
        run.main(["--nnodes=1", "--rdzv-backend=static", f"--rdzv-id={uuid.uuid4()}", *meeting, *arguments])
    except (ChildFailedError, SignalException) as error:  # the ranks have said why, and this traceback would not
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
