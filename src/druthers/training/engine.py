"""The group engine: every example's loss from one pass over each distinct sequence.

A step's gradient is that of the mean loss over its examples, however they are arranged in rows.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from druthers.models.chat import Tokens
from druthers.models.layers import accelerate, recompute_layers
from druthers.models.logprobs import enable_sharing, response_logprobs, rewards
from druthers.models.packing import fill_rows, full_row
from druthers.progress import notice
from druthers.training import objectives, team
from druthers.training.batches import Pass, Step, lay_out
from druthers.training.lora import Switches, attach_lora
from druthers.training.reference import PROBE, Reference
from druthers.training.settings import MIN_TOKEN_BUDGET, WITHOUT_REFERENCE, Settings


class Engine:
    """With `adapter`, training continues from it, and the model with it is the reference."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        adapter: str | None = None,
        version: object = None,
        cache: Path | str = ":memory:",
        chat_template: str | None = None,
    ) -> None:
        self.model, self.settings = model, settings
        self.chat_template = chat_template  # in place of the model's, which the adapter then keeps
        self._token_budget = settings.token_budget or MIN_TOKEN_BUDGET
        self.adapted = attach_lora(model, settings, adapter)
        self._switches = Switches(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._start = self.weights() if adapter else None
        accelerate(model)
        if reason := enable_sharing(model, settings.max_length or 0):
            notice(f"Each response takes its own row, which is slower: {reason}.")
        if settings.checkpointing:
            recompute_layers(model)
        needed = settings.loss not in WITHOUT_REFERENCE
        self.reference = Reference(self._reference_scores, version, cache) if needed else None

    def weights(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]

    def swap(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Use these, and return those that were in use."""
        replaced = [parameter.data for parameter in self.parameters]
        for parameter, weight in zip(self.parameters, weights, strict=True):
            parameter.data = weight.to(parameter.device)
        return replaced

    def skip(self, step: Step) -> None:
        """Note a step that an earlier run took."""
        if self.reference:
            self.reference.expect(self._lay_out_mismatches(step))
            self.reference.expect(row for each in self._passes(step) for row in each.rows)

    def run(self, step: Step, scale: float = 0) -> dict[str, float]:
        """The step's mean figures. With a `scale`, also accumulate that many times the loss's gradient."""
        weight = objectives.weight([example for group in step for example in group], self.settings)
        reference_points = self._estimate_reference_points(step) if self.settings.loss == "kto" else []
        means: dict[str, float] = defaultdict(float)
        for each in self._passes(step):
            reference = self.reference.of(each.rows) if self.reference else {}
            self._switches.use_dropout(bool(scale))
            with torch.set_grad_enabled(bool(scale)):
                sums = self._pass(each, reference, scale / weight, reference_points)
            for name, total in zip(sums, torch.stack(list(sums.values())).tolist(), strict=True):
                means[name] += total / weight
        return team.summed(dict(means), self.parameters if scale else ())

    @torch.no_grad()
    def probe(self) -> float:
        return self._scores([PROBE], seed=0)[0].sum().item()

    def close(self) -> None:
        if self.reference:
            self.reference.close()
        self.reference = None  # it refers back, which would keep the model in memory

    def _passes(self, step: Step) -> list[Pass]:
        return lay_out(team.own_share(step), self._token_budget, full_row(self.model.device))

    def _lay_out_mismatches(self, step: Step) -> list[list[Tokens]]:
        """Without gradients, a row keeps one layer's activations, so it can be longer than the budget."""
        sequences = {
            each for group in team.own_share(step) for example in group for each in example.mismatched
        }
        return fill_rows(sequences, lambda _: 2 * self._token_budget)

    @torch.no_grad()
    def _estimate_reference_points(self, step: Step) -> list[float]:
        """KTO's z for each batch: the mean log-ratio of its mismatched rows in all processes, or else 0."""
        rows = self._lay_out_mismatches(step)
        totals: dict[str, float] = defaultdict(float)
        if rows and self.reference:
            reference = self.reference.of(rows)
            self._switches.use_dropout(False)
            policy: dict[Tokens, Tensor] = {}
            for row in rows:
                policy.update(zip(row, response_logprobs(self.model, row), strict=True))
            examples = [example for group in team.own_share(step) for example in group if example.mismatched]
            log_ratios = objectives.compute_log_ratios([e.mismatched for e in examples], policy, reference)
            for example, log_ratio in zip(examples, log_ratios.tolist(), strict=True):
                totals[str(example.batch_index)] += log_ratio
        totals = team.summed(dict(totals), ())
        row_counts = Counter(example.batch_index for group in step for example in group)
        return [max(0, totals.get(str(index), 0) / count) for index, count in sorted(row_counts.items())]

    def _pass(
        self, work: Pass, reference: objectives.Scores, scale: float, reference_points: list[float]
    ) -> dict[str, Tensor]:
        """Rows that do not fit together run twice: for the loss, then each for its part of the gradient."""
        split = bool(scale) and len(work.rows) > 1
        seeds, policy = torch.randint(2**62, [len(work.rows)]).tolist(), dict[Tokens, Any]()
        with torch.set_grad_enabled(bool(scale) and not split):
            for row, seed in zip(work.rows, seeds, strict=True):
                policy.update(zip(row, self._scores(row, seed), strict=True))
        if split:
            policy = {sequence: score.detach().requires_grad_() for sequence, score in policy.items()}
        sums = objectives.sums(work.examples, policy, reference, self.settings, reference_points)
        if scale:
            (sums["loss"] * scale).backward()
        for row, seed in zip(work.rows, seeds, strict=True) if split else ():
            torch.autograd.backward(self._scores(row, seed), [policy[sequence].grad for sequence in row])
        return sums

    def _scores(self, row: Sequence[Tokens], seed: int) -> list[Tensor]:
        if self.settings.lora_dropout:
            torch.manual_seed(seed)
        return (rewards if self.settings.loss == "reward" else response_logprobs)(self.model, row)

    @torch.no_grad()
    def _reference_scores(self, row: Sequence[Tokens]) -> list[Tensor]:
        self._switches.use_dropout(False)
        if self._start is None:
            with self._switches.without_adapter():
                return response_logprobs(self.model, row)
        current = self.swap(self._start)
        try:
            return response_logprobs(self.model, row)
        finally:
            self.swap(current)
