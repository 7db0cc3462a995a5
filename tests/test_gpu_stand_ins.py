"""The code for CUDA, on a CPU, with stand-ins for FlashAttention's kernel and for CUDA graphs."""

import random
from itertools import pairwise

import pytest
import torch
from helpers import PAIRS
from tiny import ARCHITECTURES, tiny_model, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from twins import assert_matches_plain, engine_and_twin, tokenised

from druthers.models import attention, generation, layers, slots
from druthers.models.logprobs import enable_sharing

SHARED = [name for name in ARCHITECTURES if "unshared" not in name]
FLASH = torch.ops.aten._flash_attention_forward


def documented_flash(query, key, value, own, whole, most_own, most_whole, *switches, scale, **window):
    """What FlashAttention says that it computes, after the real operator has accepted the call."""
    meta = [each.to("meta") for each in (query, key, value, own, whole)]
    assert FLASH(*meta, most_own, most_whole, *switches, scale=scale, **window)[0].shape == query.shape
    assert (own.dtype, own.diff().max(), whole.diff().max()) == (torch.int32, most_own, most_whole)
    assert switches == (0, True, False)
    outputs = []
    for (a, b), (c, d) in zip(pairwise(own.tolist()), pairwise(whole.tolist()), strict=True):
        age = torch.arange(d - c)[-(b - a) :, None] - torch.arange(d - c)
        seen = (age >= 0) & (age <= window.get("window_size_left", d))
        heads = (each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d]))
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True)
        outputs.append(mixed.transpose(0, 1))
    return [torch.cat(outputs)]


@pytest.mark.parametrize("architecture", SHARED)
def test_flash_attention_and_fused_norms_keep_the_gradient(architecture, monkeypatch):
    monkeypatch.setattr(attention, "FUSED_ON", ("cpu",))
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", documented_flash)
    monkeypatch.setattr(layers, "_norm", layers._fused_norm)
    engine, twin = engine_and_twin(tiny_model(architecture), sft_weight=0.5)
    assert engine.model.config._attn_implementation == attention.NAME
    assert_matches_plain(engine, twin, tokenised(PAIRS, tiny_tokenizer()))


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory, and runs none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:
            waits = any(each is not None and each.dtype == torch.bool for each in arguments[1])
        assert not waits, f"{operator} would wait for the GPU"
        assert "lift_fresh" not in str(operator), "a copy from the host cannot be recorded"
        self.calls.append(
            (operator, arguments, options or {}, result := operator(*arguments, **options or {}))
        )
        return result

    def replay(self):
        self.replays, now = self.replays + 1, {}
        for operator, *given, recorded in self.calls:
            arguments, options = tree_map_only(torch.Tensor, lambda each: now.get(id(each), each), given)
            result = operator(*arguments, **options)
            now.update(zip(map(id, tree_leaves(recorded)), tree_leaves(result), strict=True))
        recorded.copy_(result)


@pytest.mark.parametrize("architecture", SHARED)
def test_replayed_steps_write_the_same_answers(architecture, monkeypatch):
    model, chance, graphs = tiny_model(architecture), random.Random(0), []
    layers.accelerate(model)
    enable_sharing(model, 512)
    prompts = [(5, 6, *chance.choices(range(2, 200), k=length)) for length in (0, 3, 9, 30)]
    requests = {str(n): generation.Request(prompts[n // 2], chance.randint(1, 20), 1, n) for n in range(8)}

    def answers():
        return {each.key: each.tokens for each in generation.generate(model, requests, (), batch_size=3)}

    expected = answers()
    monkeypatch.setattr(slots, "REPLAY_WIDTH", 16)
    monkeypatch.setattr(slots, "can_replay", lambda _: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graphs.append(graph) or graph)
    assert answers() == expected
    assert len(graphs) > 1 and sum(graph.replays for graph in graphs) > 10
