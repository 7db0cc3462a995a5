"""The keys and values of the answers being written, so that answers can come and go one at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from druthers.models.attention import tree_attention
from druthers.models.chat import Tokens
from druthers.models.kernels import soft_cap
from druthers.models.packing import Branches, pack
from druthers.models.replays import Replays, can_replay

Ids = tuple[int, ...]
REPLAY_WIDTH = 256


class Slots:
    """For models that take packed rows. One row holds each answer's newest token, and then any new prompts.

    The answers in progress fill the first slots, and nothing is copied as they grow.
    """

    refills = True

    def __init__(self, model: Any, count: int, capacity: int) -> None:
        self._model, self._size = model, (count, capacity)
        self._store: Tensor | None = None  # [layers, keys and values, slots, heads, tokens, size]
        self._lengths: list[int] = []
        self._cleared = 0
        self._replays = Replays() if can_replay(model) else None

    def advance(self, kept: list[int], tokens: list[int], prompts: Sequence[Ids]) -> Tensor:
        """Slot `kept[n]` becomes slot n and takes `tokens[n]`. Returns its logits, then each prompt's."""
        for slot, source in enumerate(kept):
            if slot != source and self._store is not None:
                used = self._store[..., : self._lengths[source], :]
                used[:, :, slot] = used[:, :, source]
        going, (count, capacity) = len(kept), self._size
        ids, positions = list(tokens), [self._lengths[source] for source in kept]
        self._lengths = [position + 1 for position in positions] + [len(prompt) for prompt in prompts]
        self._going, self._width, device = going, max(self._lengths), self._model.device
        if self._replays and not prompts:
            # So that few shapes occur, the idle slots write a token too, and the width is rounded up.
            self._going, self._width = count, min(capacity, self._width + -self._width % REPLAY_WIDTH)
            idle = [0] * (count - going)
            inputs = torch.tensor([ids + idle, positions + idle, range(count)], device=device)
            return self._replays(self._one_token_each, inputs, self._width)[:going]
        places, ends = [(n, position, n) for n, position in enumerate(positions)], list(range(going))
        branches = Branches()
        if prompts:
            row = pack([Tokens(prompt, len(prompt)) for prompt in prompts], device)
            ids, positions, branches = (
                ids + row.ids.tolist(),
                positions + row.positions.tolist(),
                row.branches,
            )
            for slot, path in enumerate(row.paths, going):
                places += [(slot, position, going + index) for position, index in enumerate(path)]
                ends.append(going + path[-1])
        inputs = torch.tensor([ids, positions], device=device)
        return self._logits(inputs, inputs.new_tensor(places).T.unbind(), branches, inputs.new_tensor(ends))

    def _one_token_each(self, inputs: Tensor) -> Tensor:
        _, positions, slots = inputs
        return self._logits(inputs, (slots, positions, slots), Branches(), slots)

    def _logits(self, inputs: Tensor, places: tuple[Tensor, ...], branches: Branches, ends: Tensor) -> Tensor:
        """`places` has the slot and the position of each token to store, and its index in the row."""
        self._places, self._masks = places, dict[int | None, Tensor]()
        states = self._model.base_model(
            input_ids=inputs[:1], position_ids=inputs[1:2], use_cache=False, branches=branches, slots=self
        ).last_hidden_state[0, ends]
        cap = getattr(self._model.config, "final_logit_softcapping", None)
        return soft_cap(self._model.get_output_embeddings()(states), cap)

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, **how: Any) -> Tensor:
        """As `tree_attention`, whose options `how` holds."""
        store, going, (slot, position, source) = self._layer(layer.layer_idx, key), self._going, self._places
        store[:, slot, :, position] = torch.cat([key, value]).permute(2, 0, 1, 3)[source]
        outputs = []
        if going:
            mask = self._mask(how["sliding_window"])
            keys, values = store[:, :going, :, : mask.shape[-1]]
            # Heads that share a key become rows of one product.
            queries = query[0, :, :going].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
            if cap := how["softcap"]:
                mixed = soft_cap(queries @ keys.mT * how["scaling"], cap).add_(mask).softmax(-1) @ values
            else:
                mixed = torch.nn.functional.scaled_dot_product_attention(
                    queries, keys, values, mask, scale=how["scaling"]
                )
            outputs.append(mixed.flatten(1, 2)[None])
        if how["branches"]:
            query, key, value = (each[:, :, going:] for each in (query, key, value))
            outputs.append(tree_attention(layer, query, key, value, None, **how)[0])
        return torch.cat(outputs, 1)

    def _layer(self, index: int, key: Tensor) -> Tensor:
        """Memory is touched only as far as it is used. It is cleared since a mask cannot hide a NaN."""
        if self._store is None:
            (count, capacity), layers = self._size, self._model.config.num_hidden_layers
            self._store = key.new_empty(layers, 2, count, key.shape[1], capacity, key.shape[3])
        if self._width > self._cleared:
            self._store[..., self._cleared : self._width, :] = 0
            self._cleared = self._width
        return self._store[index]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            age = self._places[1][: self._going, None] - torch.arange(self._width, device=self._model.device)
            seen = (age >= 0) & (age < (window or self._width))
            self._masks[window] = torch.where(seen, 0, -torch.inf).to(self._model.dtype)[:, None, None]
        return self._masks[window]


class PaddedBatch:
    """The same for any other model, on the cache of transformers. Answers can leave it, but not join."""

    refills = False

    def __init__(self, model: Any) -> None:
        self._model = model

    def advance(self, kept: list[int], tokens: list[int], prompts: Sequence[Ids]) -> Tensor:
        if prompts:
            distinct = list(dict.fromkeys(prompts))
            padding = [max(map(len, distinct)) - len(prompt) for prompt in distinct]
            padded = [(0,) * count + prompt for count, prompt in zip(padding, distinct, strict=True)]
            ids = torch.tensor(padded, device=self._model.device)
            self._mask = torch.arange(ids.shape[1], device=ids.device) >= ids.new_tensor(padding)[:, None]
            self._cache: Any = None
            self._rows = [distinct.index(prompt) for prompt in prompts]
        else:
            ids, rows = (
                torch.tensor(tokens, device=self._model.device)[:, None],
                [self._rows[n] for n in kept],
            )
            if rows != list(range(len(self._mask))):
                self._cache.reorder_cache(ids.new_tensor(rows))
            self._mask = torch.nn.functional.pad(self._mask[rows], (0, 1), value=True)
            self._rows = list(range(len(rows)))
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        logits: Tensor = output.logits[self._rows, -1]
        return logits
