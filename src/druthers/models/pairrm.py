"""PairRM (Jiang, Ren and Lin 2023): a DeBERTa encoder over a prompt and two answers, and a small head."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, DebertaV2Model, DebertaV2PreTrainedModel
from transformers.utils import logging

from druthers.errors import InputError
from druthers.models.devices import best_device
from druthers.models.finding import UNKNOWN_MODEL, refusing
from druthers.models.loading import version_of
from druthers.records import Missing

MARKERS = {"source": "<|source|>", "cand1": "<|candidate1|>", "cand2": "<|candidate2|>"}
MOST_TOKENS, MOST_PROMPT_TOKENS = 2048, 1224


class Network(DebertaV2PreTrainedModel):
    """The names, and the head's positions, are those of the published checkpoint."""

    base_model_prefix = "pretrained_model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.pretrained_model = DebertaV2Model(config)
        self.head_layer = nn.Sequential(
            nn.Identity(),
            nn.Linear(2 * size, size),
            nn.Tanh(),
            nn.Identity(),
            nn.Linear(size, config.n_tasks),
        )
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, ids: Tensor, markers: list[int]) -> Tensor:
        source, *candidates = self.pretrained_model(ids[None], torch.ones_like(ids)[None]).last_hidden_state[
            0, markers
        ]
        first, second = (self.head_layer(torch.cat([source, candidate])) for candidate in candidates)
        logit: Tensor = (first - second).mean()
        return logit


class PairRm:
    def __init__(self, name: str, config: Any) -> None:
        self._name, self._config, self.version = name, config, version_of(config, name)
        self.truncated = 0  # comparisons in which a text was cut
        with refusing(name, "no tokenizer is found", UNKNOWN_MODEL):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.special_tokens = list(self._tokenizer.get_added_vocab())
        self._marker_ids = [getattr(config, f"{part}_prefix_id") for part in MARKERS]
        if self._tokenizer.convert_tokens_to_ids(list(MARKERS.values())) != self._marker_ids:
            raise InputError(name, "its tokenizer lacks PairRM's markers", "Use llm-blender/PairRM-hf")

    @torch.no_grad()
    def logit(self, prompt: str, first: str, second: str) -> float | Missing:
        """Positive favours the first. The texts must hold no marker."""
        source, cut = self._segment(MARKERS["source"] + prompt, MOST_PROMPT_TOKENS)
        room = (MOST_TOKENS - len(source)) // 2
        (one, cut_one), (other, cut_other) = (
            self._segment(MARKERS[part] + text, room) for part, text in (("cand1", first), ("cand2", second))
        )
        if cut_one and cut_other and one[2:] == other[2:]:
            return Missing("too_long", f"the answers differ only after the {room:,} tokens that PairRM reads")
        self.truncated += cut or cut_one or cut_other
        ids = source + one + other
        markers = [ids.index(marker) for marker in self._marker_ids]
        return float(self._network(torch.tensor(ids, device=self._network.device), markers))

    def _segment(self, text: str, most: int) -> tuple[list[int], bool]:
        """Also whether it was cut. It keeps its closing token."""
        ids = self._tokenizer(text, verbose=False)["input_ids"]
        return (ids[: most - 1] + ids[-1:], True) if len(ids) > most else (ids, False)

    @cached_property
    def _network(self) -> Any:
        logging.disable_progress_bar()
        with refusing(self._name, "the weights cannot be loaded", UNKNOWN_MODEL):
            found: Any = Network.from_pretrained(
                self._name, config=self._config, dtype=torch.float32, output_loading_info=True
            )
        network, loaded = found
        if lacking := sorted(loaded["missing_keys"]):
            raise InputError(self._name, f"its files lack weights such as {lacking[0]}", "Download it again")
        return network.eval().to(best_device())
