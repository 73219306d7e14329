"""Whether a module reads each layer's weights only while that layer runs. Sharded, they have no memory otherwise."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlcore.families.any_decoder.building import layers_of
from rlcore.families.any_decoder.forward import hidden_states


def weight_read_outside_its_layer(module: Any, ids: Tensor) -> str | None:
    """The name of the first. One that several layers share is gathered for the whole pass, and so does not count."""
    layers, names = dict.fromkeys(layers_of(module)), {each: name for name, each in module.named_parameters()}
    holders = Counter(each for layer in layers for each in layer.parameters())
    owners = {each: layer for layer in layers for each in layer.parameters() if holders[each] == 1}
    running, found = set[Any](), list[str]()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            read = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each in owners)
            found.extend(names[each] for each in read if owners[each] not in running)
            return operation(*args, **kwargs or {})

    with ExitStack() as hooks, Watch():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: running.add(own)))
            hooks.enter_context(layer.register_forward_hook(lambda own, *_: running.discard(own)))
        hidden_states(module, ids)
    return found[0] if found else None
