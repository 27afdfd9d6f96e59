"""Eager torch, a layer at a time from the checkpoint. Between layers everything waits on the host.

So the device holds one layer and one row's activations, which is less than serving needs beside its weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.observer import OnDevice
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.tower import Tower


def run_reference(
    spec: GraphSpec, precision: str, feeds: Sequence[Tensors], device: torch.device, on_device: OnDevice
) -> list[Tensors]:
    """The outputs for each feed, on the host. FP8 scales in `spec` stay in force."""
    try:
        return _outputs(replace(spec, precision=precision, offloaded=False), feeds, device, on_device)
    finally:
        if device.type == "cuda":  # neither TensorRT nor a CUDA graph can use what torch's allocator keeps
            on_device(torch.cuda.empty_cache)


def _outputs(spec: GraphSpec, feeds: Sequence[Tensors], device: torch.device, on_device: OnDevice) -> list[Tensors]:
    def compute(work: Callable[..., Any], *arguments: Any) -> Any:
        if device.type == "cuda":  # this thread uploaded the weights, perhaps on a stream of its own
            torch.cuda.current_stream(device).synchronize()
        return on_device(partial(there_and_back, device, work, *arguments))

    def compute_end(end: Callable[[Any], Any], state: Tensors) -> Any:
        """The ends of a tower read only the shapes of the text's keys and values."""
        kv = {name: state[name] for name in spec.kv_inputs}
        return compute(lambda rest: end(rest | kv), {name: state[name] for name in state if name not in kv})

    module = spec.module(device, resident=False)
    if not isinstance(module, Tower):
        return [compute(module, feed) for feed in feeds]
    states = [compute_end(module.enter, feed) for feed in feeds]
    for index in range(module.config.num_hidden_layers):
        layer: Any = partial(compute, module.make_layer(index))
        for state in states:
            module.advance(state, index, layer)
        del layer  # before the next is uploaded
    return [compute_end(module.leave, state) for state in states]


@torch.no_grad()
def there_and_back(device: torch.device, work: Callable[..., Any], *arguments: Any) -> Any:
    """Copying the result back waits for the device, so a robot's next call never queues behind this one."""
    if device.type == "cpu":
        return work(*arguments)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # convolutions use TF32 by default
        return _moved(work(*_moved(arguments, device)), torch.device("cpu"))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_moved(item, device) for item in value]
    return value.to(device)
