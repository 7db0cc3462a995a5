"""Sending the metrics to TensorBoard or Weights & Biases, on request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from druthers.errors import InputError
from druthers.records import Row
from druthers.training.results import Metrics

TRACKERS = ("tensorboard", "wandb")


@contextmanager
def tracking(tracker: str | None, out: Path, settings: Row) -> Iterator[Callable[[Metrics], None]]:
    if tracker == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        def write(metrics: Metrics) -> None:
            for name, value in _figures(metrics).items():
                writer.add_scalar(name, value, metrics.step)

        with SummaryWriter(out / tracker) as writer:
            yield write
    elif tracker == "wandb":
        import wandb

        try:
            run = wandb.init(dir=out, config=settings)
        except wandb.Error as error:
            raise InputError("--track", str(error).rstrip("."), "Log in, or set WANDB_MODE=offline") from None
        with run:
            yield lambda metrics: run.log(_figures(metrics), step=metrics.step)
    else:
        yield lambda metrics: None


def _figures(metrics: Metrics) -> dict[str, float]:
    values = msgspec.structs.asdict(metrics).items()
    return {f"{metrics.split}/{name}": value for name, value in values if isinstance(value, float)}
