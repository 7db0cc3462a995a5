"""Continuous batching: a finished answer's place goes to the next prompt, read once for all its draws.

Each answer has its own random stream, so it does not depend on its neighbours in the batch.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from druthers.models import attention
from druthers.models.slots import Ids, PaddedBatch, Slots

TOKENS_PER_SLOT = 1024  # longer requests run fewer at a time, in the same memory
NEW_PROMPT_TOKENS = 2048  # read in one step, in which a common prefix counts once
BLOCK = 256  # of the vocabulary
# cuDNN's attention makes a plan for each new shape, and here every step has one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Request(NamedTuple):
    ids: Ids
    limit: int  # of new tokens
    temperature: float
    seed: int
    steer: Callable[[Tensor], int | None] | None = None  # picks each token from the logits, or None to end


@dataclass
class Writing:
    key: str
    request: Request
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    finish_reason: str = ""  # then "stop", or "length" when the limit cut it off


def generate(
    model: Any, requests: Mapping[str, Request], stops: Container[int], batch_size: int
) -> Iterator[Writing]:
    """Each answer, as it ends."""
    waiting = sorted(requests.items(), key=lambda item: (-_room(item[1]), item[1].ids))
    while waiting:
        capacity = _room(waiting[0][1])
        count = max(1, min(batch_size, batch_size * TOKENS_PER_SLOT // capacity))
        band = [item for item in waiting if count == batch_size or 2 * _room(item[1]) > capacity]
        count, waiting = min(count, len(band)), waiting[len(band) :]
        packed = model.config._attn_implementation == attention.NAME
        yield from _write(Slots(model, count, capacity) if packed else PaddedBatch(model), count, band, stops)


@torch.inference_mode()
def _write(
    batch: Slots | PaddedBatch, count: int, requests: list[tuple[str, Request]], stops: Container[int]
) -> Iterator[Writing]:
    waiting, active, kept = deque(requests), list[Writing](), list[int]()
    while waiting or active:
        new = _admitted(waiting, count - len(active), count, batch.refills)
        last_tokens = [each.tokens[-1] for each in active]
        with sdpa_kernel(WITHOUT_CUDNN):
            logits = batch.advance(kept, last_tokens, [each.request.ids for each in new])
        active += new
        for writing, token in zip(active, _next_tokens(logits, active), strict=True):
            if token is None or (token in stops and not writing.request.steer):
                writing.finish_reason = "stop"
            else:
                writing.tokens.append(token)
                writing.finish_reason = "length" if len(writing.tokens) == writing.request.limit else ""
        yield from (writing for writing in active if writing.finish_reason)
        # The last answers move into the gaps, and the others stay where they are.
        going = [slot for slot, writing in enumerate(active) if not writing.finish_reason]
        kept = [going.pop() if active[slot].finish_reason else slot for slot in range(len(going))]
        active = [active[slot] for slot in kept]


def _admitted(waiting: deque[tuple[str, Request]], free: int, count: int, refills: bool) -> list[Writing]:
    """A prompt's draws wait until they fit together, unless they are so many that slots would idle."""
    new, read = list[Writing](), 0
    while waiting and (read < NEW_PROMPT_TOKENS if refills else free == count):
        prompt = waiting[0][1].ids
        draws = len(list(takewhile(lambda item: item[1].ids == prompt, waiting)))  # noqa: B023
        if (room := free - len(new)) < min(draws, max(1, count // 8)):
            break
        read += len(prompt) - len(commonprefix([new[-1].request.ids if new else (), prompt]))
        for _ in range(min(draws, room)):
            key, request = waiting.popleft()
            new.append(Writing(key, request, np.random.default_rng(request.seed)))
    return new


def _next_tokens(logits: Tensor, active: Sequence[Writing]) -> list[int | None]:
    temperatures = [writing.request.temperature for writing in active]
    drawn = draw(logits, temperatures, [writing.random for writing in active]) if any(temperatures) else ()
    return [
        each.request.steer(row) if each.request.steer else drawn[n] if temperatures[n] else int(row.argmax())
        for n, (each, row) in enumerate(zip(active, logits, strict=True))
    ]


def draw(logits: Tensor, temperatures: Sequence[float], streams: Sequence[np.random.Generator]) -> list[int]:
    """An exponential race among blocks of the vocabulary, and then within the winner.

    That is exact, and takes a few hundred random numbers. With one number and a running sum, the rounding
    that comes of other neighbours in the batch would often move a draw to the next token.
    """
    scaled = logits.float() / logits.new_tensor(temperatures, dtype=torch.float32).clamp_(min=1e-6)[:, None]
    mass = torch.nn.functional.pad(scaled.softmax(1), (0, -logits.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    waits = np.stack([stream.standard_exponential(mass.shape[1] + BLOCK) for stream in streams])
    speeds = mass.new_tensor(1 / waits)
    block = (mass.sum(2) * speeds[:, BLOCK:]).argmax(1)
    within = (mass[range(len(mass)), block] * speeds[:, :BLOCK]).argmax(1)
    tokens: list[int] = (block * BLOCK + within).tolist()
    return tokens


def _room(request: Request) -> int:
    return len(request.ids) + request.limit
