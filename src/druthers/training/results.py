"""What training reports. Reports and the command line read these without importing torch."""

from pathlib import Path
from typing import Literal

import msgspec

from druthers.records import ADAPTER_FILES, Result

RECORD = "training.json"
CONVERGED = 0.95


class Metrics(msgspec.Struct, omit_defaults=True):
    """Means over one step, or over the validation set after `step` steps. Not every loss has them all."""

    split: Literal["train", "validation"]
    step: int
    loss: float
    margin: float | None = None
    accuracy: float | None = None
    chosen_logprob: float | None = None  # per token
    rejected_logprob: float | None = None
    chosen_change: float | None = None  # per token, from the reference
    kl: float | None = None  # KTO's reference point z, in nats a response
    gradient_norm: float | None = None  # before clipping
    learning_rate: float | None = None
    tokens_per_second: float | None = None  # a shared token counts once
    peak_megabytes: float | None = None


class TrainResult(Result, kw_only=True):
    out: str
    loss: str
    pairs: int  # or rows, where the data is not pairs
    validation_pairs: int
    dropped: dict[str, int]
    steps: int
    resumed_after: int
    kept_step: int
    first_loss: float
    final_loss: float
    trainable_parameters: int
    seconds: float  # tokenising, the reference pass, training and validation; not loading the model
    pairs_per_second: float
    device: str
    precision: str
    warnings: list[str]
    history: list[Metrics]

    @property
    def steps_to_converge(self) -> int | None:
        """When the validation loss had made 95% of its whole fall. None if that was only at the end."""
        losses = {metrics.step: metrics.loss for metrics in self.history if metrics.split == "validation"}
        start = max(self.first_loss, next(iter(losses.values()), 0))
        enough = start - CONVERGED * (start - min(losses.values(), default=start))
        return next(
            (step for step, loss in losses.items() if loss <= enough < start and step < self.steps), None
        )


class _Record(msgspec.Struct):
    result: TrainResult


def read_training(adapter: Path) -> TrainResult | None:
    """None where the folder is gone, or another trainer made it."""
    try:
        record = msgspec.json.decode((adapter / RECORD).read_bytes(), type=_Record)
    except OSError, ValueError:
        return None
    return record.result if (adapter / ADAPTER_FILES[1]).exists() else None
