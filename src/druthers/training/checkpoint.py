"""The state of a run between two steps, saved so that a killed run ends as an unbroken one would."""

import shutil
import time
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from druthers.files import Output, write_jsonl
from druthers.models.finding import refusing
from druthers.ranks import is_leader
from druthers.records import ADAPTER_FILES, CHAT_TEMPLATE_FILE
from druthers.training.engine import Engine
from druthers.training.results import Metrics

STATE, METRICS = "state.pt", "metrics.jsonl"
WORK_PER_SAVE = 50  # so that saving takes a fiftieth of the time, however large the adapter


@dataclass
class State:
    step: int = 0  # the last that is done
    loss_scale: float = 1
    history: list[Metrics] = field(default_factory=list)
    best_weights: list[Tensor] = field(default_factory=list)

    @property
    def validations(self) -> list[Metrics]:
        return [metrics for metrics in self.history if metrics.split == "validation"]

    @property
    def best(self) -> Metrics:
        return min(self.validations, key=lambda metrics: metrics.loss)


class Checkpoint:
    """A folder that loads as an adapter. Its name must hold a hash of all that decides the run."""

    def __init__(self, folder: Path, engine: Engine, optimiser: torch.optim.Optimizer) -> None:
        self.folder, self._engine, self._optimiser = folder, engine, optimiser
        self._next_save = 0.0

    def load(self) -> State | None:
        if not (self.folder / STATE).exists():
            return None
        with refusing(str(self.folder), "the checkpoint cannot be read", "Delete it to start again"):
            saved: dict[str, Any] = torch.load(self.folder / STATE, map_location="cpu")
        self._engine.swap(saved.pop("weights"))
        self._optimiser.load_state_dict(saved.pop("optimiser"))
        history = msgspec.json.decode(saved.pop("history"), type=list[Metrics])
        if is_leader():
            write_jsonl(self.folder / METRICS, history)
        return State(history=history, **saved)

    def save_if_due(self, state: State) -> None:
        if (started := time.monotonic()) < self._next_save or not is_leader():
            return
        saved = vars(state) | {"weights": self._engine.weights(), "optimiser": self._optimiser.state_dict()}
        with Output(self.folder, [*ADAPTER_FILES, CHAT_TEMPLATE_FILE, STATE]).staged() as scratch:
            save_adapter(self._engine, scratch)
            torch.save(saved | {"history": msgspec.json.encode(state.history).decode()}, data := BytesIO())
            (scratch / STATE).write_bytes(data.getbuffer())  # so that a full disk is an OSError
        self._next_save = time.monotonic() + WORK_PER_SAVE * (time.monotonic() - started)

    def note(self, metrics: Metrics) -> None:
        """For following a run as it goes."""
        if is_leader():
            with (self.folder / METRICS).open("ab") as file:
                file.write(msgspec.json.encode(metrics) + b"\n")

    def remove(self) -> None:
        if is_leader():
            shutil.rmtree(self.folder, ignore_errors=True)


def save_adapter(engine: Engine, folder: Path) -> None:
    with refusing(
        str(folder.parent), "the adapter cannot be saved", "Free some space, and run the command again"
    ):
        engine.adapted.save_pretrained(folder, save_embedding_layers=False)
        if engine.chat_template is not None:
            (folder / CHAT_TEMPLATE_FILE).write_text(engine.chat_template, encoding="utf-8")
