"""What a user can choose about training, checked before anything slow happens."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from druthers.errors import InputError, require

# Each loss with the options that it takes, and their defaults.
LOSSES: dict[str, dict[str, float]] = {
    "dpo": {"beta": 0.1, "label_smoothing": 0, "sft_weight": 0},
    "robust": {"beta": 0.1, "label_smoothing": 0.1, "sft_weight": 0},
    "ipo": {"beta": 0.1, "sft_weight": 0},
    "hinge": {"beta": 0.1, "sft_weight": 0},
    "apo-zero": {"beta": 0.1, "sft_weight": 0},
    "length-desensitised": {"beta": 0.1, "length_weight": 0.5, "label_smoothing": 0, "sft_weight": 0},
    "simpo": {"beta": 2.0, "gamma": 0.5, "sft_weight": 0},
    "orpo": {"beta": 0.1},
    "kto": {"beta": 0.1},
    "sft": {},
    "reward": {},
}
CLASS_WEIGHTS = ("desirable_weight", "undesirable_weight")  # of kto; by default they balance the data
TERMS = ("beta", "label_smoothing", "length_weight", "gamma", "sft_weight", *CLASS_WEIGHTS)
OF_A_NEW_ADAPTER = ("lora_rank", "lora_alpha", "lora_targets")
WITHOUT_REFERENCE = ("simpo", "orpo", "sft", "reward")
MIN_TOKEN_BUDGET = 4096  # by default
PRECISIONS = ("fp32", "bf16", "fp16")
CHOICES = {
    "precision": (None, *PRECISIONS),
    "bits": (None, 4, 8),
    "schedule": ("linear", "cosine", "constant"),
    "keep": ("last", "best"),
}
COUNTS = (
    *("epochs", "max_steps", "batch_size", "accumulation", "max_length", "token_budget"),
    *("lora_rank", "validate_every", "patience"),
)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    loss: str
    terms: dict[str, float]  # the loss's own options
    learning_rate: float
    schedule: str
    warmup: float
    epochs: int
    max_steps: int | None
    batch_size: int
    accumulation: int
    curriculum: bool
    max_length: int | None
    token_budget: int | None
    precision: str | None
    bits: int | None
    checkpointing: bool
    lora_rank: int
    lora_alpha: float
    lora_dropout: float
    lora_targets: tuple[str, ...]
    validate_every: int | None
    patience: int | None
    keep: str
    seed: int

    def __post_init__(self) -> None:
        for name in COUNTS:
            value = getattr(self, name)
            require(value is None or (isinstance(value, int) and value > 0), option(name), value, "1 or more")
        for name, choices in CHOICES.items():
            listed = ", ".join(str(choice) for choice in choices if choice)
            require(getattr(self, name) in choices, option(name), getattr(self, name), f"one of {listed}")
        for name in ("learning_rate", "lora_alpha"):
            require(0 < getattr(self, name) < math.inf, option(name), getattr(self, name), "more than 0")
        require(0 <= self.lora_dropout < 1, "--lora-dropout", self.lora_dropout, "at least 0 and under 1")
        whole_or_share = 0 <= self.warmup < 1 or (0 < self.warmup < math.inf and self.warmup % 1 == 0)
        require(whole_or_share, "--warmup", self.warmup, "a number of steps, or a share of them under 1")
        both = self.epochs > 1 and self.max_steps is not None
        require(
            not both, "--epochs", self.epochs, "it or --max-steps, which takes as many epochs as it needs"
        )


def settings_from(given: Mapping[str, Any]) -> Settings:
    """From all the options of `train`, with the defaults that depend on other options."""
    targets = (
        given["lora_targets"]
        if isinstance(given["lora_targets"], str)
        else ",".join(given["lora_targets"] or ())
    )
    derived = {
        "terms": loss_terms(given["loss"], **{name: given[name] for name in TERMS}),
        "lora_rank": 8 if given["lora_rank"] is None else given["lora_rank"],
        "lora_alpha": 16 if given["lora_alpha"] is None else given["lora_alpha"],
        "lora_targets": tuple(targets.replace(",", " ").split()),
        "keep": given["keep"] or ("best" if given["patience"] else "last"),
    }
    return Settings(**{name: {**given, **derived}[name] for name in Settings.__struct_fields__})


def list_loss_options(loss: str) -> list[str]:
    return [*LOSSES[loss], *(CLASS_WEIGHTS if loss == "kto" else ())]


def loss_terms(loss: str, **given: float | None) -> dict[str, float]:
    """The loss's options, with their defaults. One that it would ignore is refused."""
    require(loss in LOSSES, "--loss", loss, f"one of {', '.join(LOSSES)}")
    terms = dict(LOSSES[loss])
    for name, value in given.items():
        if value is None:
            continue
        if name not in list_loss_options(loss):
            takers = ", ".join(other for other in LOSSES if name in list_loss_options(other))
            raise InputError(
                option(name), f"the loss {loss} has no use for it", f"Leave it out, or use {takers}"
            )
        allowed, wanted = {
            "beta": (0 < value < math.inf, "more than 0"),
            "label_smoothing": (0 <= value < 0.5, "at least 0 and under 0.5"),
            "length_weight": (0 <= value <= 1, "0 to 1"),
        }.get(name, (0 <= value < math.inf, "0 or more"))
        require(allowed, option(name), value, wanted)
        terms[name] = value
    return terms


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
