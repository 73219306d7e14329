"""Which ranks share a bundle of Ray's placement group, and which bundle each rank gets.

Ray keeps a bundle on one node, but puts the bundles on the nodes in any order.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from rlcore.cluster.placement import Devices, fits
from rlcore.core.layout import Placement


def bundle_sizes(placement: Placement, devices: Devices) -> list[int]:
    """In the order of the ranks. A bundle holds whole `Placement.blocks`, and all that fits of a CP or EP group."""
    for widest in range(max(devices.per_node or [1]), 1, -1):
        if fits(sizes := _bundles_up_to(widest, placement), devices):
            return sizes
    return placement.blocks


def bundle_of_each_rank(sizes: Sequence[int], nodes: Sequence[str]) -> list[int]:
    """`nodes` has each bundle's. Bundles of one size swap places, so that neighbouring ranks are on the same node."""
    ranks_on = Counter(node for node, size in zip(nodes, sizes, strict=True) for _ in range(size))
    unused = defaultdict(list)
    # The fullest nodes come first, so that the groups of ranks end where the nodes do.
    for bundle in sorted(range(len(sizes)), key=lambda bundle: (-ranks_on[nodes[bundle]], nodes[bundle])):
        unused[sizes[bundle]].append(bundle)
    return [bundle for size in sizes for bundle in [unused[size].pop(0)] * size]


def _bundles_up_to(widest: int, placement: Placement) -> list[int]:
    layouts = {site.first_rank: site.layout for site in placement.others.values() if site.first_rank}
    layouts[0] = placement.layout
    blocks, sizes = [block for block in placement.blocks for _ in range(block)], []
    for world in filter(None, placement.worlds):
        block, layout = blocks[world.start], layouts.get(world.start)  # separate engines have no layout
        group = math.lcm(block, layout.tp * layout.cp, layout.ep * layout.expert_tp) if layout else block
        size = max((size for size in range(block, widest + 1, block) if group % size == 0), default=block)
        sizes += [size] * (len(world) // size)
    return sizes
