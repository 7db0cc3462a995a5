"""From what the model says of each sequence to the loss and the figures of some examples.

Everything is a sum, to be divided by the whole step's weight. So no figure depends on how a step is cut up.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from druthers.models.chat import TokenizedSample, Tokens
from druthers.training.examples import Example, count_targets
from druthers.training.losses import PAIR_LOSSES, Side, desensitised_sum, kto
from druthers.training.settings import WITHOUT_REFERENCE, Settings

# At the start, policy and reference differ only by rounding. That is a tie, and counts as half right.
TIE = 1e-4

Scores = Mapping[Tokens, Tensor]  # a log-probability per token, or one reward


def weight(examples: Sequence[Example], settings: Settings) -> int:
    """SFT averages over tokens, and every other loss over examples."""
    if settings.loss == "sft":
        return sum(count_targets(side) for example in examples for side in example.sides)
    return len(examples)


def sums(
    examples: Sequence[Example],
    policy: Scores,
    reference: Scores,
    settings: Settings,
    reference_points: Sequence[float] = (),
) -> dict[str, Tensor]:
    """Under the names of `Metrics`. `reference_points` has KTO's z for each batch of the step."""
    if settings.loss == "sft":
        total = torch.cat([_concat(policy, example.sides[0]) for example in examples]).sum()
        return {"loss": -total, "chosen_logprob": total}
    if settings.loss == "reward":
        figures = _rewards(examples, policy)
    elif settings.loss == "kto":
        figures = _labeled_rows(examples, policy, reference, settings, reference_points)
    else:
        figures = _pairs(examples, policy, reference, settings)
    if (margin := figures.get("margin")) is not None:
        figures["accuracy"] = torch.where(margin.abs() < TIE, 0.5, (margin > 0).float())
    return {name: values.sum() for name, values in figures.items()}


def _rewards(examples: Sequence[Example], policy: Scores) -> dict[str, Tensor]:
    """Bradley–Terry on pairs. On scored answers, the sigmoid of the reward learns the score."""
    rewards = torch.stack([torch.stack([policy[side[-1]] for side in example.sides]) for example in examples])
    if rewards.shape[1] == 1:
        targets = rewards.new_tensor([example.score for example in examples])
        return {"loss": binary_cross_entropy_with_logits(rewards[:, 0], targets, reduction="none")}
    margin = rewards[:, 0] - rewards[:, 1]
    required_margins = rewards.new_tensor([example.margin for example in examples])
    return {"loss": -logsigmoid(margin - required_margins), "margin": margin}


def _labeled_rows(
    examples: Sequence[Example],
    policy: Scores,
    reference: Scores,
    settings: Settings,
    reference_points: Sequence[float],
) -> dict[str, Tensor]:
    samples = [example.sides[0] for example in examples]
    log_ratios = compute_log_ratios(samples, policy, reference)
    is_desirable = log_ratios.new_tensor([example.score for example in examples]) == 1
    points = log_ratios.new_tensor([reference_points[example.batch_index] for example in examples])
    rewards = settings.terms["beta"] * (log_ratios - points)
    return {
        "loss": kto(log_ratios, is_desirable, points, **settings.terms),
        "margin": torch.where(is_desirable, rewards, -rewards),
        "kl": points,
    }


def compute_log_ratios(samples: Sequence[TokenizedSample], policy: Scores, reference: Scores) -> Tensor:
    """Each sample's summed log-probability under the policy, less that under the reference."""
    policy_tokens = torch.cat([_concat(policy, sample) for sample in samples])
    reference_tokens = torch.cat([_concat(reference, sample) for sample in samples]).to(policy_tokens.device)
    token_ratios = (policy_tokens - reference_tokens).split(list(map(count_targets, samples)))
    return torch.stack([ratios.sum() for ratios in token_ratios])


def _concat(scores: Scores, sample: TokenizedSample) -> Tensor:
    return scores[sample[0]] if len(sample) == 1 else torch.cat([scores[sequence] for sequence in sample])


def _pairs(
    examples: Sequence[Example], policy: Scores, reference: Scores, settings: Settings
) -> dict[str, Tensor]:
    terms = dict(settings.terms)
    sft_weight, length_weight = terms.pop("sft_weight", 0), terms.pop("length_weight", 1)
    sequences = [side for example in examples for side in example.sides]
    device, target_counts = policy[sequences[0][0]].device, list(map(count_targets, sequences))
    lengths = torch.tensor(target_counts, device=device)
    common = lengths.view(-1, 2).amin(1).repeat_interleave(2)
    filled = torch.arange(max(target_counts), device=device) < lengths[:, None]

    def padded(scores: Scores) -> Tensor:
        tokens = torch.cat([_concat(scores, each) for each in sequences]).to(device)
        return tokens.new_zeros(filled.shape).masked_scatter(filled, tokens)

    mine = padded(policy)
    theirs = padded(reference) if reference else torch.zeros_like(mine)

    def sides(later_weight: float) -> list[Side]:
        summed = [desensitised_sum(each, common, later_weight) for each in (mine, theirs)]
        return [Side(summed[0][index::2], summed[1][index::2], lengths[index::2]) for index in (0, 1)]

    (chosen, rejected), (whole, whole_rejected) = sides(length_weight), sides(1)
    good, bad = whole.per_token, whole_rejected.per_token
    gap = good - bad if settings.loss in WITHOUT_REFERENCE else chosen.gain - rejected.gain
    return {
        "loss": PAIR_LOSSES[settings.loss](chosen, rejected, **terms) - sft_weight * good,
        "margin": terms["beta"] * gap,
        "chosen_logprob": good,
        "rejected_logprob": bad,
        **({"chosen_change": whole.gain / whole.length} if reference else {}),
    }
