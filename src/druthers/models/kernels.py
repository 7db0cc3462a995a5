"""Frozen layers with their gradients written out, so that they keep and copy as little as they can.

Autograd keeps or copies every intermediate of a layer. Since the base weights are frozen, most of
those serve nothing, and on a CPU touching fresh memory costs as much as the arithmetic on it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from druthers.models.products import product


class FrozenLinear(torch.autograd.Function):
    """`weight` is a function, so that a quantised one is expanded only for a moment."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Callable[[], Tensor], bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(x, weight(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return product(grad, ctx.weight().T), None, None


class Rotate(torch.autograd.Function):
    """Rotary positions. The gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _rotated(grad, cos, sin, -1), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result, half = x * cos, x.shape[-1] // 2
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result


class LoraLinear(torch.autograd.Function):
    """x @ (weight + scale · b @ a).T + bias"""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        rows, a, b, ctx.scale = x.flatten(0, -2), a.to(x.dtype), b.to(x.dtype), scale
        low_rank = product(rows, a)
        ctx.save_for_backward(rows, weight, a, b, low_rank)
        return product(rows, weight, bias).addmm_(low_rank, b.T, alpha=scale).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, low_rank = ctx.saved_tensors
        d_y = grad.flatten(0, -2).contiguous()
        d_low_rank = product(d_y, b.T).mul_(ctx.scale)
        d_x = product(d_y, weight.T).addmm_(d_low_rank, a).unflatten(0, grad.shape[:-1])
        return d_x, None, None, d_low_rank.T @ rows, (low_rank.T @ d_y).T.mul_(ctx.scale), None


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1] + epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad * weight
        along_x = (grad * x).mean(-1, keepdim=True) * scale.square()
        return grad.addcmul_(x, along_x, value=-1).mul_(scale), None, None


class SwiGlu(torch.autograd.Function):
    """silu(gate(x)) · up(x)"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        gate, up = product(x, w_gate), product(x, w_up)
        if not ctx.needs_input_grad[0]:
            return silu(gate, inplace=True).mul_(up)
        ctx.save_for_backward(gate, up, w_gate, w_up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gate, up, w_gate, w_up = ctx.saved_tensors
        # The saved tensors are spent here, so they double as scratch space.
        d_gate = torch.ops.aten.silu_backward(up.mul_(grad), gate, grad_input=up)
        d_up = silu(gate, inplace=True).mul_(grad)
        return product(d_gate, w_gate.T).add_(product(d_up, w_up.T)), None, None


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    """cap·tanh(scores / cap), in place."""
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def soft_cap_slope(capped: Tensor, cap: float) -> Tensor:
    return 1 - (capped / cap).square_()
