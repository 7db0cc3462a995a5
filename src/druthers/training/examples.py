"""From groups of text to examples of token ids, with a count of all that cannot be used."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from druthers.models.chat import ChatFormat, TokenizedSample
from druthers.records import Group, Prompt


class Example(NamedTuple):
    sides: tuple[TokenizedSample, ...]  # the chosen and the rejected, or one sample
    score: float | None = None  # a pair's score gap, a sample's score from 0 to 1, or its KTO label
    margin: float = 0  # by which a reward model must prefer the chosen side
    mismatched: TokenizedSample = ()  # for KTO: this prompt with another prompt's response
    batch_index: int = 0  # for KTO: which of its step's batches it is in


Examples = list[Example]  # of one group, which stay together


class Tokeniser:
    def __init__(self, chat: ChatFormat, max_length: int) -> None:
        self._chat, self._max_length = chat, max_length
        self.moved = 0  # answers whose context in training is not the one that generation gives

    def __call__(self, groups: Iterable[Group], dropped: Counter[str]) -> list[Examples]:
        """Over-long examples go to `dropped`: a cut could remove the end, or a pair's only difference."""
        tokenized_groups = []
        for group in groups:
            examples = []
            for example in self._make_examples(group):
                if drop_reason := self._find_drop_reason(example):
                    dropped[drop_reason] += 1
                else:
                    examples.append(example)
            if examples:
                tokenized_groups.append(examples)
        return tokenized_groups

    def _find_drop_reason(self, example: Example) -> str | None:
        if max(len(sequence.ids) for side in example.sides for sequence in side) > self._max_length:
            return "over_max_length"
        if not all(map(count_targets, example.sides)):
            return "empty_side"
        return "identical_sides" if len(set(example.sides)) < len(example.sides) else None

    def _make_examples(self, group: Group) -> Examples:
        # A pair's sides must start at one token, and any other sample starts where it would alone.
        batches: dict[Prompt | int, list[int]] = {}
        for index, sample in enumerate(group.samples):
            batches.setdefault(sample.prompt if group.pairs else index, []).append(index)
        tokens: dict[int, TokenizedSample] = {}
        for indices in batches.values():
            prompt = group.samples[indices[0]].prompt
            tokenized = self._chat.tokenize(prompt, [group.samples[index].response for index in indices])
            tokens.update(zip(indices, tokenized, strict=True))
            if tokenized[0][0].start < len(self._chat.prompt_ids(prompt)):
                self.moved += len(indices)
        if not group.pairs:
            return [Example((tokens[index],), score) for index, score in enumerate(group.scores)]
        return [
            Example((tokens[pair.chosen], tokens[pair.rejected]), pair.score_delta, pair.margin)
            for pair in group.pairs
        ]


def count_targets(sample: TokenizedSample) -> int:
    return sum(sequence.target_count for sequence in sample)


def get_prompt_ids(sample: TokenizedSample) -> tuple[int, ...]:
    return sample[0].ids[: sample[0].start]
