"""Response log-probabilities: the one function behind training, its reference pass and teacher forcing."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from druthers.models import attention
from druthers.models.chat import Tokens
from druthers.models.head import head_logprobs
from druthers.models.layers import accelerate
from druthers.models.packing import PackedRow, fill_rows, full_row, pack

# Families whose layers mix tokens through attention alone, and whose head is a matrix with at most a bias
# and a cap. The tests hold each one to its ordinary forward pass.
SHARING_FAMILIES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "llama",
    "mistral",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
)
TRIAL = [Tokens((2, 3, 4, 5, 6, 7), 3), Tokens((2, 3, 4, 8, 9), 3)]


@torch.no_grad()
def enable_sharing(model: Any, longest: int) -> str | None:
    """Switch the model to packed rows where that is exact. Otherwise leave it, and return the reason."""
    config, rope = model.config, getattr(model.config, "rope_parameters", None) or {}
    if config.model_type not in SHARING_FAMILIES or getattr(config, "use_bidirectional_attention", False):
        return f"sharing is not verified for {config.model_type} models"
    steady = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    if rope.get("rope_type") in ("dynamic", "longrope") and longest > steady:
        return f"past {steady} tokens, this model's position encoding depends on the length of the row"
    # A table goes stale when a family gains an option, so the model itself has the last word.
    score: Any = _last_states if hasattr(model, "score") else response_logprobs
    usual = config._attn_implementation
    apart = torch.hstack(score(model, TRIAL))
    model.set_attn_implementation(attention.NAME)
    error = (torch.hstack(score(model, TRIAL)) - apart).norm() / apart.norm()
    if not error > (1e-3 if model.dtype == torch.float32 else 0.05):
        return None
    model.set_attn_implementation(usual)
    return "shared rows did not give this model's own numbers in a trial"


def response_logprobs(model: Any, sequences: Sequence[Tokens], temperature: float = 1) -> list[Tensor]:
    """For each sequence, the log-probability of each of its targets, in float32."""
    if model.config._attn_implementation != attention.NAME:
        return [_in_its_own_row(model, sequence, temperature) for sequence in sequences]
    row, cap = pack(sequences, model.device), getattr(model.config, "final_logit_softcapping", None)
    logprobs = head_logprobs(
        _states(model, row, row.states), model.get_output_embeddings(), row.targets, cap, temperature
    )
    return list(logprobs[row.scored].split([sequence.target_count for sequence in sequences]))


def rewards(model: Any, sequences: Sequence[Tokens]) -> list[Tensor]:
    """A classifier's one logit for each."""
    return list(model.score(torch.stack(_last_states(model, sequences)))[:, 0])


@torch.inference_mode()
def summed_logprobs(
    model: Any, sequences: Sequence[Tokens], temperature: float = 1
) -> Iterator[tuple[Tokens, float]]:
    """Each response's total, as it is ready."""
    accelerate(model)
    enable_sharing(model, max(len(sequence.ids) for sequence in sequences))
    # A long prompt is worth a longer row, in which more responses share it.
    for row in fill_rows(sequences, lambda sequence: full_row(model.device) + 2 * sequence.start):
        totals = (
            each.clamp(max=0).cpu().double().sum().item()
            for each in response_logprobs(model, row, temperature)
        )
        yield from zip(row, totals, strict=True)


def _states(model: Any, row: PackedRow, wanted: Tensor) -> Tensor:
    output = model.base_model(
        input_ids=row.ids[None], position_ids=row.positions[None], use_cache=False, branches=row.branches
    )
    states: Tensor = output.last_hidden_state[0].index_select(0, wanted)
    return states


def _last_states(model: Any, sequences: Sequence[Tokens]) -> list[Tensor]:
    """Like transformers' classifiers, at the last token that is no pad."""
    trimmed = [_without_padding(sequence, model.config.pad_token_id) for sequence in sequences]
    if model.config._attn_implementation == attention.NAME:
        row = pack(trimmed, model.device)
        return list(_states(model, row, row.ids.new_tensor([path[-1] for path in row.paths])).float())
    rows = (torch.tensor([sequence.ids], device=model.device) for sequence in trimmed)
    return [model.base_model(input_ids=ids, use_cache=False)[0][0, -1].float() for ids in rows]


def _in_its_own_row(model: Any, sequence: Tokens, temperature: float) -> Tensor:
    ids = torch.tensor(sequence.ids, device=model.device)
    positions = ids.new_tensor(sequence.select_targets(range(len(ids))))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, positions - 1]
    return -torch.nn.functional.cross_entropy(logits.float() / temperature, ids[positions], reduction="none")


def _without_padding(sequence: Tokens, pad: int | None) -> Tokens:
    end = next((n for n in range(len(sequence.ids), 1, -1) if sequence.ids[n - 1] != pad), 1)
    return Tokens(sequence.ids[:end], end)
