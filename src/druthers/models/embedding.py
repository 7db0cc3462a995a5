"""Sentence embeddings from a Hugging Face encoder, by mean pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from druthers.models.devices import best_device
from druthers.models.finding import refusing
from druthers.progress import progress

BATCH, MOST_TOKENS = 64, 256  # sentence models are trained on no more


class Embedder:
    def __init__(self, name: str) -> None:
        logging.disable_progress_bar()
        with refusing(name, "unknown model", "Give a sentence-embedding model: a folder or a Hub id"):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model: Any = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        self._model.eval().to(best_device())

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Unit vectors. Zeros where the model cannot read part of a text, since that part may differ."""
        vectors = np.zeros((len(texts), self._model.config.hidden_size), np.float32)
        limit = min(MOST_TOKENS, self._tokenizer.model_max_length)
        by_length = np.argsort([len(text) for text in texts])
        with progress("Embedding prompts", len(texts)) as advance:
            for start in range(0, len(texts), BATCH):
                rows = by_length[start : start + BATCH]
                batch = self._tokenizer(
                    [texts[row] for row in rows.tolist()],
                    padding=True,
                    truncation=True,
                    max_length=limit,
                    return_tensors="pt",
                ).to(self._model.device)
                mask = batch["attention_mask"].unsqueeze(-1)
                pooled = torch.nn.functional.normalize((self._model(**batch).last_hidden_state * mask).sum(1))
                unknown = (batch["input_ids"] == (self._tokenizer.unk_token_id or -1)).any(1, keepdim=True)
                vectors[rows] = (pooled * ((mask.sum(1) < limit) & ~unknown)).cpu().numpy()
                advance(len(rows), "")
        return vectors
