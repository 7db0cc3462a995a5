"""KTO's class weights, and the mismatched rows from which it estimates its reference point z.

As in TRL, z is the mean log-ratio of one batch's prompts with each other's responses, and is at least 0.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix

from druthers.errors import InputError
from druthers.models.chat import TokenizedSample, Tokens
from druthers.training.examples import Examples, get_prompt_ids
from druthers.training.settings import CLASS_WEIGHTS


def balance_classes(terms: Mapping[str, float], groups: Sequence[Examples], source: str) -> dict[str, float]:
    """`terms` with both class weights. Without either, each class has half of the total weight."""
    if not terms.keys().isdisjoint(CLASS_WEIGHTS):
        return dict.fromkeys(CLASS_WEIGHTS, 1.0) | dict(terms)
    labels = [example.score for group in groups for example in group]
    counts = labels.count(1), labels.count(0)
    if not all(counts):
        cause = (
            f"every usable row is {'desirable' if counts[0] else 'undesirable'}, and KTO needs both classes"
        )
        raise InputError(source, cause, "Add rows of the other class, or imitate good rows with --loss sft")
    weights = {name: len(labels) / (2 * count) for name, count in zip(CLASS_WEIGHTS, counts, strict=True)}
    return dict(terms) | weights


def add_mismatches(
    step: Sequence[Examples], all_groups: Sequence[Examples], batch_size: int, max_length: int
) -> list[Examples]:
    """Divide `step` into batches, and give each row a response of the previous prompt in its batch.

    The rotation is across prompts, since within one it would give matched rows. A batch of one prompt takes
    the responses of another in `all_groups`. Rotating across the batches of a step would train worse.
    """
    batches: list[list[Examples]] = [[]]
    for group in step:
        if sum(map(len, batches[-1])) >= batch_size:
            batches.append([])
        batches[-1].append(group)
    result = []
    for batch_index, batch in enumerate(batches):
        for index, group in enumerate(batch):
            donors = batch[index - 1] if len(batch) > 1 else _find_other_group(group, all_groups)
            examples = []
            for row, example in enumerate(group):
                donor = donors[row % len(donors)].sides[0] if donors else ()
                mismatched = (
                    _replace_prompt(donor, get_prompt_ids(example.sides[0]), max_length) if donor else ()
                )
                examples.append(example._replace(mismatched=mismatched, batch_index=batch_index))
            result.append(examples)
    return result


def _find_other_group(group: Examples, all_groups: Sequence[Examples]) -> Examples:
    """One that depends on `group` alone, so that the reference scores it once for all epochs."""
    first = hash(group[0].sides[0]) % len(all_groups)
    candidates = (all_groups[first], all_groups[first - 1])
    return next((other for other in candidates if other is not group), [])


def _replace_prompt(sample: TokenizedSample, prompt_ids: tuple[int, ...], max_length: int) -> TokenizedSample:
    """The response of `sample` after `prompt_ids`, truncated at `max_length`."""
    old_prompt_ids, sequences = get_prompt_ids(sample), []
    for ids, start, masked_ranges in sample:
        # A template can render the end of the prompt differently before a later turn.
        old_length = len(commonprefix([old_prompt_ids, ids[:start]]))
        new_length = max(1, len(prompt_ids) - (len(old_prompt_ids) - old_length))
        shift, new_ids = new_length - old_length, (prompt_ids[:new_length] + ids[old_length:])[:max_length]
        ranges = [(first + shift, min(end + shift, len(new_ids))) for first, end in masked_ranges]
        if start + shift < len(new_ids):
            sequences.append(
                Tokens(new_ids, start + shift, tuple(span for span in ranges if span[0] < span[1]))
            )
    return tuple(sequences)
