"""Making a local model answer in JSON of a given shape, as a server's structured output does."""

from collections.abc import Container, Generator
from typing import Any

from torch import Tensor

from druthers.records import Row, as_json

Steps = Generator[int, Tensor, Tensor]  # gives tokens, is sent the logits after each, and returns the last


class Form:
    """Fills in an object of short texts and choices, greedily. Call it with each step's logits."""

    def __init__(self, schema: Row, tokenizer: Any, stops: Container[int]) -> None:
        self._fields, self._tokenizer, self._stops = schema["properties"], tokenizer, stops
        self._steps: Steps | None = None
        self.values: Row = {}

    def __call__(self, logits: Tensor) -> int | None:
        if self._steps is None:
            self._steps = self._fill(logits)
            return next(self._steps)
        try:
            return self._steps.send(logits)
        except StopIteration:
            return None

    def _fill(self, logits: Tensor) -> Steps:
        before = "{"
        for place, (name, field) in enumerate(self._fields.items(), 1):
            opening, closing = f"{before}{as_json(name)}: ", "}" if place == len(self._fields) else ","
            if "enum" in field:
                options = {opening + as_json(value) + closing: value for value in field["enum"]}
                logits = yield from self._choose(logits, name, options)
            else:
                logits = yield from self._choose(logits, name, {opening + '"': ""})
                logits = yield from self._write(logits, name, field["maxLength"])
            before = " " if "enum" in field else '", '
        return logits

    def _choose(self, logits: Tensor, name: str, options: Row) -> Steps:
        """No option may be the beginning of another."""
        left = [(self._tokenizer.encode(text, add_special_tokens=False), v) for text, v in options.items()]
        while left[0][0]:
            token = max((ids[0] for ids, _ in left), key=lambda id_: float(logits[id_]))
            left = [(ids[1:], value) for ids, value in left if ids[0] == token]
            logits = yield token
        self.values[name] = left[0][1]
        return logits

    def _write(self, logits: Tensor, name: str, most: int) -> Steps:
        tokens: list[int] = []
        while (token := int(logits.argmax())) not in self._stops:
            text, quote, _ = self._tokenizer.decode([*tokens, token]).partition('"')
            self.values[name] = text[:most].strip()
            if quote or "\n" in text or len(text) >= most:
                break
            tokens.append(token)
            logits = yield token
        return logits
