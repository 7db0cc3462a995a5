"""Prefix-tree attention over long paths on a CPU, with torch's fused kernel.

The kernel's causal mask needs as many queries as keys. So a branch attends to its shared prefix with no
mask and to its own tokens causally, and the two results are merged by their log-sum-exps. Only the kernel's
private entry points return those.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from druthers.models.packing import Branch

MIN_PATH_LENGTH = 1024  # below this, blocks of plain matrix products are as fast


class FusedTreeAttention(torch.autograd.Function):
    """[1, heads, tokens, size] in and out."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, branches: list[Branch], scale: float
    ) -> Tensor:
        output, logsumexp = torch.empty_like(query), query.new_empty(query.shape[:3])
        for branch in branches:
            rows = _get_rows(branch)
            results = [
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    query[:, :, rows], key[:, :, indices], value[:, :, indices], 0.0, is_causal, scale=scale
                )
                for indices, is_causal in _iter_key_ranges(branch)
            ]
            total = torch.stack([part_logsumexp for _, part_logsumexp in results]).logsumexp(0)
            output[:, :, rows] = sum(
                part * (part_logsumexp - total).exp()[..., None] for part, part_logsumexp in results
            )
            logsumexp[:, :, rows] = total
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.branches, ctx.scale = branches, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
        for branch in ctx.branches:
            rows = _get_rows(branch)
            for indices, is_causal in _iter_key_ranges(branch):
                inputs = (
                    grad[:, :, rows].contiguous(),
                    query[:, :, rows],
                    key[:, :, indices],
                    value[:, :, indices],
                )
                gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *inputs, output[:, :, rows], logsumexp[:, :, rows], 0.0, is_causal, scale=ctx.scale
                )
                d_query[:, :, rows] += gradients[0]
                d_key.index_add_(2, indices, gradients[1])
                d_value.index_add_(2, indices, gradients[2])
        return d_query, d_key, d_value, None, None


def _get_rows(branch: Branch) -> slice:
    return slice(branch.offset, branch.offset + len(branch.path) - branch.shared)


def _iter_key_ranges(branch: Branch) -> Iterator[tuple[Tensor, bool]]:
    """The row indices of some keys, and whether the causal mask applies to them."""
    if branch.shared:
        yield branch.path[: branch.shared], False
    yield branch.path[branch.shared :], True
