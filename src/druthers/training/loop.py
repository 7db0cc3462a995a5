"""The optimiser loop: AdamW with a schedule and clipping, validation along the way, and early stopping."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from druthers.errors import InputError
from druthers.models.packing import row_length
from druthers.progress import notice, progress
from druthers.records import digest
from druthers.training.batches import Step, distinct_sequences
from druthers.training.checkpoint import Checkpoint, State
from druthers.training.engine import Engine
from druthers.training.results import Metrics
from druthers.training.settings import Settings

MAX_GRADIENT_NORM = 1.0
VALIDATIONS = 4  # by default; spread evenly, the last after the final step
FP16_LOSS_SCALE = 1024  # lifts small gradients into fp16's range


def learning_rate(step: int, steps: int, settings: Settings) -> float:
    """For a step counted from 1. It is never 0, which would waste the step."""
    warmup = warmup_steps(steps, settings)
    if step <= warmup:
        return settings.learning_rate * step / (warmup + 1)
    done = (step - 1 - warmup) / (steps - warmup)
    shapes = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
    return settings.learning_rate * shapes[settings.schedule]


def warmup_steps(steps: int, settings: Settings) -> int:
    return int(settings.warmup) if settings.warmup >= 1 else math.ceil(settings.warmup * steps)


class Loop:
    def __init__(self, engine: Engine, steps: list[Step], validation: Step, checkpoint: Path) -> None:
        self._engine, self._settings, self._steps, self._validation = (
            engine,
            engine.settings,
            steps,
            validation,
        )
        self._optimiser = torch.optim.AdamW(engine.parameters, weight_decay=0, fused=True)
        self.checkpoint = Checkpoint(checkpoint, engine, self._optimiser)
        scale = FP16_LOSS_SCALE if engine.model.dtype == torch.float16 else 1
        self.state = self.checkpoint.load() or State(loss_scale=scale)
        self.resumed_after = self.state.step
        every, total = self._settings.validate_every, len(steps)
        evenly = (math.ceil(total * part / VALIDATIONS) for part in range(1, VALIDATIONS))
        self._validate_after = (
            {total, *(range(every, total, every) if every else evenly)} if validation else set()
        )

    def run(self, track: Callable[[Metrics], None], peak: Callable[[], float]) -> int:
        """Leave the weights to keep in the engine, and return their step."""
        state = self.state
        if state.step:
            notice(f"Resuming after step {state.step}.")
        for step in self._steps[: state.step]:
            self._engine.skip(step)
        with progress("Training", len(self._steps) - state.step) as advance:
            while state.step < len(self._steps) and not self._out_of_patience():
                found = [self._learn(peak)]
                advance(1, _describe(found[0]))
                if state.step in self._validate_after:
                    found.append(self._validate())
                    notice(f"Validation after step {state.step}: {_describe(found[1])}")
                for metrics in found:
                    self.checkpoint.note(metrics)
                    track(metrics)
        if self._settings.keep == "best":
            self._engine.swap(state.best_weights)
            return state.best.step
        self._require_finite(self._engine.probe())  # no step has run on the last update's weights
        return state.step

    def _learn(self, peak: Callable[[], float]) -> Metrics:
        state, engine, started = self.state, self._engine, time.perf_counter()
        step, number = self._steps[state.step], state.step + 1
        while True:
            torch.manual_seed(int(digest([self._settings.seed, number]), 16))
            self._optimiser.zero_grad()
            figures = engine.run(step, state.loss_scale)
            gradients = [parameter.grad for parameter in engine.parameters if parameter.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients).item() / state.loss_scale
            if math.isfinite(norm) or state.loss_scale <= 1:
                break
            state.loss_scale /= 4  # an overflow in fp16: the step is taken again, and never skipped
        self._require_finite(figures["loss"] + norm)
        self.checkpoint.save_if_due(state)  # before the update, with weights that have just proved sound
        torch._foreach_mul_(gradients, min(1, MAX_GRADIENT_NORM / (norm + 1e-6)) / state.loss_scale)
        rate = self._optimiser.param_groups[0]["lr"] = learning_rate(number, len(self._steps), self._settings)
        self._optimiser.step()
        tokens = sum(row_length(distinct_sequences(group)) for group in step)
        measured: dict[str, Any] = {
            "gradient_norm": norm,
            "learning_rate": rate,
            "tokens_per_second": tokens / (time.perf_counter() - started),
            "peak_megabytes": peak(),
        }
        state.step = number
        state.history.append(Metrics("train", number, **figures, **measured))
        return state.history[-1]

    def _validate(self) -> Metrics:
        state, metrics = (
            self.state,
            Metrics("validation", self.state.step, **self._engine.run(self._validation)),
        )
        self._require_finite(metrics.loss)
        state.history.append(metrics)
        if self._settings.keep == "best" and state.best is metrics:
            state.best_weights = self._engine.weights()
        return metrics

    def _out_of_patience(self) -> bool:
        if self._settings.patience is None or not (validations := self.state.validations):
            return False
        return len(validations) - 1 - validations.index(self.state.best) >= self._settings.patience

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            remedy = "Lower --learning-rate"
            if self._engine.model.dtype == torch.float16:
                remedy = "Use --precision bf16, or lower --learning-rate"
            if self.checkpoint.folder.exists():
                remedy += f". The last sound checkpoint is {self.checkpoint.folder}"
            raise InputError(f"after step {self.state.step}", "the loss is no longer finite", remedy)


def _describe(metrics: Metrics) -> str:
    if metrics.margin is None:
        return f"loss {metrics.loss:.3f}"
    return f"loss {metrics.loss:.3f}, margin {metrics.margin:.3f}, accuracy {metrics.accuracy:.0%}"
