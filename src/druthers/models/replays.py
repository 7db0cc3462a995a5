"""CUDA graphs. Launching the kernels of one token's step takes several times as long as running them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


def can_replay(model: Any) -> bool:
    """Some position encodings read the positions back from the GPU, which cannot be recorded."""
    rope = str(getattr(model.config, "rope_parameters", None))
    return model.device.type == "cuda" and "dynamic" not in rope and "longrope" not in rope


class Replays:
    def __init__(self) -> None:
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, function: Callable[[Tensor], Tensor], inputs: Tensor, shape: Hashable) -> Tensor:
        """`function(inputs)`, valid until the next call. For one `shape`, it must launch the same kernels."""
        if shape not in self._recorded:
            result = function(inputs)  # libraries set themselves up on a first call, which cannot be recorded
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                self._recorded[shape] = graph, inputs, function(inputs)
            return result
        graph, recorded_inputs, output = self._recorded[shape]
        recorded_inputs.copy_(inputs)
        graph.replay()
        return output
