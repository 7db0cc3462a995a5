"""The vocabulary head, in chunks, with its gradient formed in the forward pass.

With a frozen head W, the gradient of log softmax(Wh)[t] is W[t] − softmax(Wh)·W: one vector per
position, whatever the loss turns out to be. Keeping that instead of the logits means that no
positions × vocabulary matrix is ever stored or computed twice. A soft cap c·tanh(z/c) multiplies
each word's term by 1 − tanh².
"""

from typing import Any

import torch
from torch import Tensor

from druthers.models.kernels import soft_cap, soft_cap_slope
from druthers.models.products import product

# On a CPU, small enough to stay in the processor's cache. A GPU wants fewer, larger pieces.
VOCABULARY_CHUNK, GPU_VOCABULARY_CHUNK = 2048, 16384


def head_logprobs(
    states: Tensor, head: torch.nn.Linear, targets: Tensor, cap: float | None, temperature: float = 1
) -> Tensor:
    """log p(target), in float32, for each row of `states`: [n, hidden], [n] → [n]."""
    bias = None if head.bias is None else head.bias / temperature
    logprobs: Tensor = _Head.apply(
        states / temperature, head.weight, bias, targets, cap and cap / temperature
    )
    return logprobs


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None
    ) -> Tensor:
        # A running softmax over slices of the vocabulary.
        peak = states.new_full((len(states), 1), -torch.inf, dtype=torch.float32)
        total, wanted = torch.zeros_like(peak), torch.zeros_like(peak)
        expected = torch.zeros_like(states, dtype=torch.float32)
        size, targets = VOCABULARY_CHUNK if states.is_cpu else GPU_VOCABULARY_CHUNK, targets[:, None]
        for first in range(0, len(weight), size):
            rows = weight[first : first + size]
            logits = product(states, rows, None if bias is None else bias[first : first + size])
            if cap:  # otherwise half precision will do: the largest terms, near the peak, lose nothing
                logits = logits.float()
            slope = soft_cap_slope(soft_cap(logits, cap), cap) if cap else None
            here = logits.gather(1, (targets - first).clamp_(0, len(rows) - 1))
            wanted = torch.where(targets >= first, here, wanted)
            previous, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            rescale, mass = (previous - peak).exp_(), logits.sub_(peak.to(logits.dtype)).exp_()
            total.mul_(rescale).add_(mass.sum(1, keepdim=True, dtype=torch.float32))
            if ctx.needs_input_grad[0]:
                mass = mass if slope is None else mass.mul_(slope)
                expected.mul_(rescale).add_(product(mass.to(rows.dtype), rows.T))
        towards = weight[targets[:, 0]] * (soft_cap_slope(wanted, cap) if cap else 1)
        ctx.save_for_backward((towards - expected / total).to(states.dtype))
        return (wanted - peak - total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (direction,) = ctx.saved_tensors
        return (grad[:, None] * direction).to(direction.dtype), None, None, None, None
