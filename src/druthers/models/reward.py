"""Rewards from any sequence classifier with one output."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from druthers.errors import InputError
from druthers.models.chat import Tokens
from druthers.models.layers import accelerate
from druthers.models.loading import LocalModel
from druthers.models.logprobs import enable_sharing, rewards
from druthers.models.packing import fill_rows, full_row
from druthers.records import Missing, Prompt, Response, as_transcript

ENCODER_BATCH_TOKENS = 2048

Texts = Mapping[str, tuple[Prompt, Response]]
Logits = Iterator[tuple[str, float | Missing]]


class RewardModel:
    """An answer that does not fit gets no reward, since a cut would remove the token that is scored."""

    def __init__(self, local: LocalModel) -> None:
        self._local, self.version = local, local.version
        self.special_tokens = list(local.chat.tokenizer.get_added_vocab())

    def logits(self, texts: Texts) -> Logits:
        return self._of_decoder(texts) if self._local.is_decoder else self._of_encoder(texts)

    @cached_property
    def _model(self) -> Any:
        model = self._local.load()
        if self._local.is_decoder:
            if not model.score.weight.any():
                raise InputError(self._local.name, "it has no trained reward head", "Name a reward model")
            accelerate(model)
            enable_sharing(model, self._local.context)
        return model

    @torch.no_grad()
    def _of_decoder(self, texts: Texts) -> Logits:
        """As training scores them: never padded, and with a prompt's answers sharing it."""
        keys: dict[Tokens, list[str]] = {}
        for key, (prompt, response) in texts.items():
            tokens = self._local.chat.tokenize(prompt, [response])[0][-1]
            if len(tokens.ids) > self._local.context:
                yield key, _too_long(len(tokens.ids), self._local.context)
            else:
                keys.setdefault(tokens, []).append(key)
        for row in fill_rows(keys, lambda tokens: full_row(self._model.device) + 2 * tokens.start):
            for tokens, reward in zip(row, rewards(self._model, row), strict=True):
                yield from ((key, float(reward)) for key in keys[tokens])

    @torch.no_grad()
    def _of_encoder(self, texts: Texts) -> Logits:
        tokenizer, fitting = self._local.chat.tokenizer, []
        limit = min(self._local.context, tokenizer.model_max_length)
        for key, (prompt, response) in texts.items():
            # As a batch, since a lone empty answer would be taken for no answer.
            batch = tokenizer([as_transcript(prompt)], [as_transcript(response)], verbose=False)
            if (length := len(batch["input_ids"][0])) > limit:
                yield key, _too_long(length, limit)
            else:
                fitting.append((length, key, {name: values[0] for name, values in batch.items()}))
        fitting.sort(key=lambda each: each[0])
        while fitting:
            count = max(1, ENCODER_BATCH_TOKENS // fitting[-1][0]) if tokenizer.pad_token else 1
            _, keys, inputs = zip(*fitting[-count:], strict=True)
            del fitting[-count:]
            padded = tokenizer.pad(list(inputs), padding=count > 1, padding_side="right", return_tensors="pt")
            yield from zip(
                keys, self._model(**padded.to(self._model.device)).logits[:, 0].tolist(), strict=True
            )


def _too_long(length: int, limit: int) -> Missing:
    return Missing("too_long", f"its {length:,} tokens pass the model's {limit:,}")
