"""What only an answer's decoded text can tell, worked out for just the answers that need it."""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from druthers.datasets.episodes import AlignedPair, Attempt, align_first_difference, align_pair
from druthers.datasets.identity import answer_bytes, answer_length
from druthers.datasets.shapes import Standard
from druthers.datasets.spool import Spool
from druthers.keys import Column, numbered
from druthers.processes import forked_map, processes_for
from druthers.readers.columns import TEXT, Table
from druthers.records import Response

BATCH, EPISODE_BATCH = 1024, 64
_decode = msgspec.json.Decoder(Response).decode


def settle_repeats(samples: Table, rows: Column, spool: Spool) -> None:
    """Afterwards, two of a prompt's `rows` have one `answer` exactly when they are the same answer.

    An undecoded answer is first known by the hash of its JSON, which a stray space or another escaping
    changes. Only answers to one prompt that also end alike can be the same, so only those are decoded.
    """
    alike, first = numbered(samples["prompt"][rows], samples["ending"][rows])
    answers, doubted = samples["answer"][rows], np.zeros(len(first), bool)
    doubted[alike[answers != answers[first][alike]]] = True
    rows = rows[doubted[alike] & samples["undecoded"][rows]]
    copy, first = numbered(samples["answer"][rows])
    keys = _reread(samples, rows[first], spool, lambda answer: xxh3_64_intdigest(answer_bytes(answer)))
    samples["answer"][rows] = keys[copy]


def side_lengths(samples: Table, pairs: Table, spool: Spool) -> Column:
    """In characters: a row for the chosen answers, and one for the rejected."""
    rows = np.concatenate([pairs["chosen"], pairs["rejected"]])
    copy, first = numbered(rows)
    return _reread(samples, rows[first], spool, answer_length).astype(np.int64)[copy].reshape(2, -1)


def read_attempts(samples: Table, rows: Column, spool: Spool) -> Iterator[Attempt]:
    """Each row's prompt and response."""
    for start in range(0, len(rows), EPISODE_BATCH):
        batch = rows[start : start + EPISODE_BATCH]
        prompts, responses = (spool.read(samples[name][batch]) for name in ("prompt_text", "answer_text"))
        yield from zip(map(_decode, prompts), map(_decode, responses), strict=True)


def find_unaligned_pairs(samples: Table, pairs: Table, shape: Standard) -> Column:
    """Which pairs are not simply two responses under one prompt, in this row format."""
    chosen, rejected = pairs["chosen"], pairs["rejected"]
    is_unaligned: Column = samples["prompt"][chosen] != samples["prompt"][rejected]
    if "dpo" in shape.per_turn:
        is_unaligned |= (samples["answer_form"][chosen] > TEXT) | (samples["answer_form"][rejected] > TEXT)
    return is_unaligned


def align_pairs(samples: Table, pairs: Table, spool: Spool, shape: Standard) -> Iterator[AlignedPair | None]:
    """None for a pair that this row format cannot hold."""
    align = align_first_difference if "dpo" in shape.per_turn else align_pair
    chosen, rejected = (read_attempts(samples, pairs[side], spool) for side in ("chosen", "rejected"))
    share_prompt = (samples["prompt"][pairs["chosen"]] == samples["prompt"][pairs["rejected"]]).tolist()
    for first, (prompt, response), is_shared in zip(chosen, rejected, share_prompt, strict=True):
        # Paraphrases count as one prompt, which is then the chosen side's.
        yield align(first, (first[0] if is_shared else prompt, response))


def _reread(samples: Table, rows: Column, spool: Spool, measure: Callable[[Response], int]) -> Column:
    spans = samples["answer_text"][rows]

    def measured(start: int) -> list[int]:
        return [measure(_decode(text)) for text in spool.read(spans[start : start + BATCH])]

    batches = forked_map(measured, range(0, len(spans), BATCH), processes_for(spans[:, 1].sum()))
    return np.array([value for batch in batches for value in batch], np.uint64)
