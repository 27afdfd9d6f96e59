"""Eager torch, a layer at a time from the checkpoint, so that a model that does not fit in float32 still runs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from evenstep_engines.backends.base import GraphSpec
from evenstep_engines.events import OnDevice
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.tower import Tower


def run_reference(
    spec: GraphSpec, precision: str, feeds: Mapping[int, Tensors], device: torch.device, on_device: OnDevice
) -> dict[int, Tensors]:
    """The outputs for each feed, on the host. FP8 scales in `spec` stay in force."""

    def compute(work: Callable[..., Any], *arguments: Any) -> Any:
        return on_device(partial(_exactly, device, work, *arguments))

    module = replace(spec, precision=precision).module(device, resident=False)
    feeds = {key: {name: tensor.to(device) for name, tensor in feed.items()} for key, feed in feeds.items()}
    if isinstance(module, Tower):
        states = {key: compute(module.enter, feed) for key, feed in feeds.items()}
        for index in range(module.config.num_hidden_layers):
            layer = module.make_layer(index)
            for state in states.values():
                compute(module.advance, state, index, layer)
        results = {key: compute(module.leave, state) for key, state in states.items()}
    else:
        results = {key: compute(module, feed) for key, feed in feeds.items()}
    return {key: {name: tensor.cpu() for name, tensor in result.items()} for key, result in results.items()}


@torch.no_grad()
def _exactly(device: torch.device, work: Callable[..., Any], *arguments: Any) -> Any:
    if device.type == "cpu":
        return work(*arguments)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # convolutions use TF32 by default
        result = work(*arguments)
    torch.cuda.current_stream(device).synchronize()  # a robot's next call must not queue behind this one
    return result
