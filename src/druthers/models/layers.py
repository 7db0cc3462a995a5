"""Swapping a model's forward passes for leaner ones that give the same values and gradients."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakMethod, proxy

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from druthers.models.attention import tree_attention
from druthers.models.kernels import FrozenLinear, LoraLinear, RmsNorm, Rotate, SwiGlu
from druthers.models.products import laid_out_for_products

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")  # their layers are nearly the same code
# Slices of one size reuse the same memory, where whole rows of every length would fragment it.
MLP_TOKENS = 512


def accelerate(model: Any) -> None:
    """Replace the forward passes in place. Call it after any adapter is attached."""
    for module in model.modules():
        if forward := _leaner_forward(module):
            module.forward = MethodType(forward, proxy(module))  # a cycle would keep a used model in memory
            if forward is _linear and module is not model.get_output_embeddings():
                module.weight.data = laid_out_for_products(module.weight.data)


def recompute_layers(model: Any) -> None:
    """Gradient checkpointing. That of transformers needs training mode, which would turn dropout on."""
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(_recomputed, WeakMethod(module.forward))


def _recomputed(forward: WeakMethod[Any], *inputs: Any, **named: Any) -> Any:
    return checkpoint(forward(), *inputs, use_reentrant=False, **named)


def _leaner_forward(module: Any) -> Callable[..., Any] | None:
    name, frozen = type(module).__name__, not any(p.requires_grad for p in module.parameters())
    if type(module) is nn.Linear and frozen and module.weight.is_cpu:
        return _linear
    if name in ("Linear8bitLt", "Linear4bit") and not isinstance(module, lora.LoraLayer):
        return _quantised
    if isinstance(module, lora.LoraLayer) and isinstance(module.base_layer, nn.Linear):
        return None if module.lora_variant or any(module.lora_bias.values()) else _lora
    if name.removesuffix("RMSNorm") in FAMILIES:
        return (
            _fused_norm if module.weight.is_cuda else _norm if module.weight.dtype == torch.float32 else None
        )
    if name.removesuffix("Attention") in FAMILIES:
        return _attention
    return _mlp if name.removesuffix("MLP") in FAMILIES and frozen and _is_plain_swiglu(module) else None


def _is_plain_swiglu(mlp: Any) -> bool:
    return mlp.config.hidden_act == "silu" and type(mlp.up_proj) is nn.Linear and mlp.up_proj.bias is None


def _linear(self: Any, x: Tensor) -> Any:
    return FrozenLinear.apply(x, lambda: self.weight, self.bias)


def _quantised(self: Any, x: Tensor) -> Any:
    """Only the weights are rounded.

    bitsandbytes' own 8-bit product also rounds a call's tokens together, so that a response's numbers
    would depend on its neighbours in the row.
    """
    from bitsandbytes.functional import dequantize_4bit

    stored, dtype = self.weight, x.dtype

    def weight() -> Any:
        if stored.dtype == torch.int8:
            return stored.data.to(dtype).mul_(stored.SCB[:, None].div(127).to(dtype))
        return dequantize_4bit(stored.data, stored.quant_state).to(dtype)

    return FrozenLinear.apply(x, weight, self.bias)


def _lora(self: Any, x: Tensor) -> Any:
    """The adapter stays in float32, and is multiplied at the precision of the model."""
    (name,), base = self.active_adapters, self.base_layer
    if self.disable_adapters:
        return base(x)
    a, b, scale = self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name]
    if (dropped := self.lora_dropout[name](x)) is x and type(base) is nn.Linear:
        return LoraLinear.apply(x, base.weight, base.bias, a, b, scale)
    return base(x) + dropped @ a.to(x.dtype).T @ (b * scale).to(x.dtype).T


def _norm(self: Any, x: Tensor) -> Any:
    return RmsNorm.apply(x, self.weight, self.variance_epsilon)


def _fused_norm(self: Any, x: Tensor) -> Any:
    return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def _mlp(self: Any, x: Tensor) -> Any:
    """`down_proj` keeps nothing and comes last, so checkpointing has no need to run it again."""
    # A short tail would run slowly, and on a GPU so would any slice.
    cuts = list(range(MLP_TOKENS, x.shape[-2] - MLP_TOKENS // 2, MLP_TOKENS)) if x.is_cpu else []
    parts = x.split([MLP_TOKENS] * len(cuts) + [x.shape[-2] - cuts[-1]], -2) if cuts else [x]
    hidden = [SwiGlu.apply(part, self.gate_proj.weight, self.up_proj.weight) for part in parts]
    return torch.cat(list(map(self.down_proj, hidden)), -2) if cuts else self.down_proj(*hidden)


def _attention(self: Any, hidden_states: Tensor, **inputs: Any) -> Any:
    """On packed rows only. It differs from the original in how it rotates."""
    if "branches" not in inputs:
        return self.__class__.forward(self, hidden_states, **inputs)
    query, key, value = (
        project(hidden_states).unflatten(-1, (-1, self.head_dim))
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    if self.config.model_type == "qwen3":
        query, key = self.q_norm(query), self.k_norm(key)
    cos, sin = (angles[:, :, None] for angles in inputs["position_embeddings"])
    query, key = Rotate.apply(query, cos, sin), Rotate.apply(key, cos, sin)
    owner = self.config if self.config.model_type == "mistral" else self
    output, _ = tree_attention(
        self,
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        None,
        branches=inputs["branches"],
        slots=inputs.get("slots"),
        scaling=self.scaling,
        sliding_window=getattr(owner, "sliding_window", None),
    )
    return self.o_proj(output.flatten(2)), None
