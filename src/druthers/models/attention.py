"""Attention over a packed row: each branch sees its own path and nothing of its siblings.

Queries go in blocks, and a block meets only the keys that it can see, so neither other branches nor
the future cost anything. The backward pass forms each block's weights again, so memory is linear.
On a GPU, FlashAttention does the same in one call, but knows no caps and needs half precision and a recent
card. Failing that, another fused kernel takes one call for each branch, and knows no windows either.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from druthers.models import cpu_attention
from druthers.models.kernels import soft_cap, soft_cap_slope
from druthers.models.packing import Branch, Branches

NAME = "druthers_tree"
QUERY_BLOCK = 64
FUSED_ON = ("cuda",)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    branches: Branches,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    slots: Any = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The transformers attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    if slots:  # answers are being written, and their earlier tokens are there
        how = {"branches": branches, "scaling": scaling, "sliding_window": sliding_window, "softcap": softcap}
        return slots.attend(module, query, key, value, **how), None
    if sliding_window and all(len(branch.path) <= sliding_window for branch in branches):
        sliding_window = None
    if query.device.type in FUSED_ON and not softcap:
        if _has_flash(query.device, query.dtype, query.shape[-1]):
            return _flash(query, key, value, branches, scaling, sliding_window), None
        if not sliding_window:
            return torch.cat([_fused(query, key, value, branch, scaling) for branch in branches], 1), None
    is_long = max(len(branch.path) for branch in branches) >= cpu_attention.MIN_PATH_LENGTH
    if query.is_cpu and is_long and not (softcap or sliding_window):
        output = cpu_attention.FusedTreeAttention.apply(
            query.float(), key.float(), value.float(), branches, scaling
        )
        return output.transpose(1, 2).to(query.dtype), None
    inputs = (each[0].float() for each in (query, key, value))
    return _TreeAttention.apply(*inputs, branches, scaling, sliding_window, softcap)[None].to(
        query.dtype
    ), None


@lru_cache
def _has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    trial = torch.empty(1, 1, 1, head_size, device=device, dtype=dtype, requires_grad=True)
    call = torch.backends.cuda.SDPAParams(trial, trial, trial, None, 0, True, False)
    return head_size % 8 == 0 and torch.backends.cuda.can_use_flash_attention(call)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, branches: Branches, scale: float, window: int | None
) -> Tensor:
    """Its causal mask aligns each branch's last query with its last key."""
    paths, *sizes = branches.end_to_end
    query, key, value = (each.transpose(1, 2).squeeze(0) for each in (query, key, value))
    seen = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    keys, values = key.index_select(0, paths), value.index_select(0, paths)
    output, *_ = torch.ops.aten._flash_attention_forward(
        query, keys, values, *sizes, 0.0, True, False, scale=scale, **seen
    )
    return output.unsqueeze(0)


def _fused(query: Tensor, key: Tensor, value: Tensor, branch: Branch, scale: float) -> Tensor:
    own = query[:, :, branch.offset : branch.offset + len(branch.path) - branch.shared]
    keys, values = (
        each.index_select(2, branch.path).repeat_interleave(query.shape[1] // key.shape[1], 1)
        for each in (key, value)
    )
    visible = causal_lower_right(own.shape[2], len(branch.path))
    return torch.nn.functional.scaled_dot_product_attention(
        own, keys, values, visible, scale=scale
    ).transpose(1, 2)


AttentionInterface.register(NAME, tree_attention)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        branches: list[Branch],
        scale: float,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        # Heads that share a key become extra rows of one product: [key heads, tokens, heads per key, size].
        query = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        query = torch.mul(query, scale, out=query.new_empty(query.shape))
        output, key_value = query.new_empty(query.transpose(0, 1).shape), torch.cat([key, value])
        for branch in branches:
            keys, values = key_value.index_select(1, branch.path).chunk(2)
            for rows, seen in _blocks(branch, window):
                scores = _mask(soft_cap(query[:, rows].flatten(1, 2) @ keys[:, seen].mT, cap), rows, window)
                _put(output, rows, scores.softmax(-1) @ values[:, seen])
        ctx.save_for_backward(query, key_value)
        ctx.layout = branches, scale, window, cap
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key_value), (branches, scale, window, cap) = ctx.saved_tensors, ctx.layout
        grad = grad.unflatten(1, (len(query), -1))
        d_query, d_key_value = grad.new_empty(grad.shape), torch.zeros_like(key_value)
        # Queries are to keys as the output's gradient is to values. Stacked, each product does the work of
        # two, and spreads evenly over the threads.
        query_grad = torch.cat([query, grad.transpose(0, 1)])
        for branch in branches:
            path = key_value.index_select(1, branch.path)
            d_path = torch.zeros_like(path)
            for rows, seen in _blocks(branch, window):
                block = query_grad[:, rows].flatten(1, 2)
                scores, d_weights = (block @ path[:, seen].mT).chunk(2)
                both = scores.new_empty(len(block), *scores.shape[1:])
                d_scores, weights = both.chunk(2)
                slope = soft_cap_slope(soft_cap(scores, cap), cap) if cap else None
                torch.softmax(_mask(scores, rows, window), -1, out=weights)
                torch._softmax_backward_data(d_weights, weights, -1, weights.dtype, grad_input=d_scores)
                if slope is not None:
                    d_scores.mul_(slope)
                _put(d_query, rows, d_scores @ path[: len(query), seen])
                d_path[:, seen].add_(both.mT @ block)
            d_key_value.index_add_(1, branch.path, d_path)
        return d_query.mul_(scale).flatten(1, 2).transpose(0, 1), *d_key_value.chunk(2), *[None] * 4


def _blocks(branch: Branch, window: int | None) -> Iterator[tuple[slice, slice]]:
    """For each block: its place in the row, and the part of the path that it sees."""
    for start in range(branch.shared, len(branch.path), QUERY_BLOCK):
        end = min(start + QUERY_BLOCK, len(branch.path))
        rows = slice(branch.offset + start - branch.shared, branch.offset + end - branch.shared)
        first = 0 if window is None else max(0, start - window + 1)
        yield rows, slice(first, end)


def _mask(scores: Tensor, rows: slice, window: int | None) -> Tensor:
    """In place. The queries are the last of the keys."""
    queries, keys = rows.stop - rows.start, scores.shape[-1]
    by_token = scores.unflatten(1, (queries, -1))
    by_token[..., -queries:].add_(_future(scores.device)[:queries, None, :queries])
    if window is not None and keys > window:
        by_token += scores.new_full((queries, keys), -torch.inf).tril_(keys - queries - window)[:, None]
    return scores


def _put(by_token: Tensor, rows: slice, block: Tensor) -> None:
    by_token[rows] = block.unflatten(1, (rows.stop - rows.start, -1)).transpose(0, 1)


@lru_cache
def _future(device: torch.device) -> Tensor:
    return torch.full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, device=device).triu_(1)
