"""`druthers train`: from a built folder or a file of examples to a PEFT adapter."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from druthers.errors import InputError, require, require_extra
from druthers.files import Output, PathLike, claimed, write_jsonl
from druthers.models.template_file import read_chat_template
from druthers.ranks import is_leader
from druthers.readers.source import Source
from druthers.records import ADAPTER_FILES, CHAT_TEMPLATE_FILE
from druthers.report.pages import training_page
from druthers.training.data import no_usable_row, read_data, validation_of
from druthers.training.results import RECORD, TrainResult
from druthers.training.settings import OF_A_NEW_ADAPTER, option, settings_from
from druthers.training.tracking import TRACKERS

FILES = (*ADAPTER_FILES, CHAT_TEMPLATE_FILE, "metrics.jsonl", RECORD, "report.html")


def train(
    data: Source,
    *,
    model: PathLike,
    out: PathLike,
    adapter: PathLike | None = None,
    loss: str = "dpo",
    beta: float | None = None,
    label_smoothing: float | None = None,
    length_weight: float | None = None,
    gamma: float | None = None,
    sft_weight: float | None = None,
    desirable_weight: float | None = None,
    undesirable_weight: float | None = None,
    chat_template: PathLike | None = None,
    learning_rate: float = 2e-4,
    schedule: str = "linear",
    warmup: float = 0,
    epochs: int = 1,
    max_steps: int | None = None,
    batch_size: int = 8,
    accumulation: int = 1,
    curriculum: bool = False,
    max_length: int | None = None,
    token_budget: int | None = None,
    precision: str | None = None,
    bits: int | None = None,
    checkpointing: bool = False,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: str | Sequence[str] | None = None,
    validation: Source | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    keep: str | None = None,
    track: str | None = None,
    seed: int = 0,
) -> TrainResult:
    """Train an adapter on `data`. Run again after a kill, it goes on from its last checkpoint."""
    given = locals()
    for name in OF_A_NEW_ADAPTER:
        require(not (adapter and given[name]), option(name), given[name], "it only for a new adapter")
    require(track in (None, *TRACKERS), "--track", track, " or ".join(TRACKERS))
    settings = settings_from(given)
    template = read_chat_template(chat_template)
    training = read_data(data, loss)
    held_out = read_data(validation_of(data, loss) if validation is None else validation, loss)
    starting = (
        [Path(adapter, name) for name in ADAPTER_FILES if Path(adapter, name).exists()] if adapter else []
    )
    output = Output(out, FILES, [*training.files, *held_out.files, *starting])
    if Path(out, "config.json").exists():
        raise InputError(
            out, "this folder holds a model, which an adapter would alter", "Choose another --out"
        )
    _require_own_template(Path(out), template)
    if not training.items:
        raise no_usable_row(training, loss)
    for extra in filter(None, ("train", bits and "quantise", track)):
        require_extra(str(extra))
    from druthers.training.run import Run

    run = Run(
        os.fspath(model),
        None if adapter is None else os.fspath(adapter),
        settings,
        training,
        held_out,
        template,
    )
    with (
        claimed(out) if is_leader() else nullcontext(),
        run.trained(Path(out), track) as (result, save_adapter),
    ):
        if is_leader():
            with output.staged() as scratch:
                save_adapter(scratch)
                write_jsonl(scratch / "metrics.jsonl", result.history)
                write_jsonl(scratch / RECORD, [run.description | {"result": result}])
                (scratch / "report.html").write_text(training_page(result), encoding="utf-8")
    return result


def _require_own_template(out: Path, template: str | None) -> None:
    """An adapter's template is replaced with the adapter. One that a user put in `out` must not be lost."""
    path = out / CHAT_TEMPLATE_FILE
    if path.is_file() and not (out / ADAPTER_FILES[0]).exists() and read_chat_template(path) != template:
        raise InputError(path, "train would replace this file, and did not write it", "Choose another --out")
