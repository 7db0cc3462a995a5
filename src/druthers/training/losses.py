"""The losses, as pure functions of summed response log-probabilities. Every tensor has one entry per example.

r is a response's log-probability under the policy less that under the reference, Δ is the chosen
response's r less the rejected one's, and m is a response's log-probability per token.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class Side(NamedTuple):
    """The chosen, or the rejected, responses."""

    policy: Tensor
    reference: Tensor
    length: Tensor

    @property
    def gain(self) -> Tensor:
        return self.policy - self.reference

    @property
    def per_token(self) -> Tensor:
        return self.policy / self.length


def dpo(chosen: Side, rejected: Side, beta: float, label_smoothing: float = 0) -> Tensor:
    """−log σ(βΔ) (Rafailov et al. 2023), with that share of the weight on the opposite preference."""
    margin = beta * (chosen.gain - rejected.gain)
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def robust(chosen: Side, rejected: Side, beta: float, label_smoothing: float) -> Tensor:
    """DPO's loss without bias, when that share of the preferences is flipped (Chowdhury et al. 2024)."""
    as_given, flipped = dpo(chosen, rejected, beta), dpo(rejected, chosen, beta)
    return ((1 - label_smoothing) * as_given - label_smoothing * flipped) / (1 - 2 * label_smoothing)


def ipo(chosen: Side, rejected: Side, beta: float) -> Tensor:
    """(Δ − 1/2β)² (Azar et al. 2023), with each r taken per token, as in TRL."""
    return (chosen.gain / chosen.length - rejected.gain / rejected.length - 1 / (2 * beta)) ** 2


def hinge(chosen: Side, rejected: Side, beta: float) -> Tensor:
    """max(0, 1 − βΔ) (Liu et al. 2023)."""
    return torch.relu(1 - beta * (chosen.gain - rejected.gain))


def apo_zero(chosen: Side, rejected: Side, beta: float) -> Tensor:
    """σ(−βr) of the chosen and σ(βr) of the rejected, each moved by itself (D'Oosterlinck et al. 2024)."""
    return torch.sigmoid(-beta * chosen.gain) + torch.sigmoid(beta * rejected.gain)


def simpo(chosen: Side, rejected: Side, beta: float, gamma: float) -> Tensor:
    """−log σ(β·(the gap in m) − γ) (Meng et al. 2024)."""
    return -logsigmoid(beta * (chosen.per_token - rejected.per_token) - gamma)


def orpo(chosen: Side, rejected: Side, beta: float) -> Tensor:
    """−m of the chosen, and β times −log σ(the gap in the log-odds of e^m) (Hong et al. 2024)."""
    means = (side.per_token.clamp(max=-1e-6) for side in (chosen, rejected))  # certainty has no odds
    good, bad = (mean - torch.log(-torch.expm1(mean)) for mean in means)
    return -chosen.per_token - beta * logsigmoid(good - bad)


def kto(
    log_ratio: Tensor,
    is_desirable: Tensor,
    reference_point: Tensor,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> Tensor:
    """σ(−β(r − z)) of a desirable row and σ(β(r − z)) of any other, weighted (Ethayarajh et al. 2024)."""
    value = beta * (log_ratio - reference_point)
    return torch.where(
        is_desirable, desirable_weight * torch.sigmoid(-value), undesirable_weight * torch.sigmoid(value)
    )


def desensitised_sum(logprobs: Tensor, common_length: Tensor, weight: float) -> Tensor:
    """Each row's sum, with the tokens past its partner's length weighted down (Liu et al. 2024)."""
    later = torch.arange(logprobs.shape[1], device=logprobs.device) >= common_length[:, None]
    return torch.where(later, weight * logprobs, logprobs).sum(1)


PAIR_LOSSES: dict[str, Callable[..., Tensor]] = {
    "dpo": dpo,
    "robust": robust,
    "ipo": ipo,
    "hinge": hinge,
    "apo-zero": apo_zero,
    "length-desensitised": dpo,
    "simpo": simpo,
    "orpo": orpo,
}
