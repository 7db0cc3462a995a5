"""Attaching a LoRA adapter through PEFT, so that what is saved is an ordinary PEFT adapter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from druthers.errors import InputError
from druthers.models.loading import with_adapter
from druthers.training.settings import Settings


def target_layers(model: Any, asked: Sequence[str]) -> list[str]:
    """The names of the layers to adapt: those asked for, or the attention projections."""
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and name != "score"
    ]
    every = sorted({name.rpartition(".")[2] for name in layers})
    targets = every if list(asked) == ["all-linear"] else list(asked) or _attention_projections(model, layers)
    for target in targets or ["attention projections"]:
        if not _matches(target, layers):
            raise InputError(
                "--lora-targets", f"`{target}` is no layer to adapt", f"Choose among {', '.join(every)}"
            )
    return targets


def continued(adapter: str) -> dict[str, Any]:
    """The settings that an adapter brings. One that the engine would train only in part is refused."""
    config: Any = PeftConfig.from_pretrained(adapter)
    others = set(getattr(config, "modules_to_save", None) or ()) - {"score", "classifier", "pre_classifier"}
    beyond = ("bias", "trainable_token_indices", "target_parameters", "layer_replication")
    if (
        type(config) is not LoraConfig
        or others
        or any(getattr(config, name, None) not in (None, "none") for name in beyond)
    ):
        remedy = "Merge it into its base with `druthers export`, and train on that model"
        raise InputError(adapter, "this adapter changes more than LoRA layers", remedy)
    names = load_peft_weights(adapter, "cpu")
    targets = sorted(
        {
            ".".join(name.partition(".lora_")[0].split(".")[-2:]).removeprefix("model.")
            for name in names
            if ".lora_" in name
        }
    )
    return {"lora_rank": config.r, "lora_alpha": config.lora_alpha, "lora_targets": targets}


def attach_lora(model: Any, settings: Settings, adapter: str | None = None) -> Any:
    """Add a new or saved adapter to `model` in place, in float32, and return PEFT's wrapper around it."""
    config: Any = LoraConfig.from_pretrained(adapter) if adapter else None
    if hasattr(model, "score"):
        model.score.float()
    if adapter:
        config.lora_dropout = settings.lora_dropout
        adapted = with_adapter(model, adapter, config=config, is_trainable=True)
    else:
        config = LoraConfig(
            task_type="SEQ_CLS" if settings.loss == "reward" else "CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
            lora_dropout=settings.lora_dropout,
            target_modules=target_layers(model, settings.lora_targets),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        adapted = get_peft_model(model, config)
    # PEFT keeps these as a set, whose order in the saved file would change from run to run.
    saved: Any = adapted.active_peft_config
    if isinstance(saved.target_modules, set):
        saved.target_modules = sorted(saved.target_modules)
    return adapted.eval()


class Switches:
    """PEFT's own walk the whole model each time, which on a GPU takes as long as a forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]

    def use_dropout(self, on: bool) -> None:
        """The base model's own dropout stays off: with it, the policy would not start at the reference."""
        for layer in self._layers:
            if layer.lora_dropout.training != on:
                layer.lora_dropout.train(on)

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        for layer in self._layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self._layers:
                layer.enable_adapters(True)


def _attention_projections(model: nn.Module, layers: list[str]) -> list[str]:
    """The shortest names that pick out the projections: `q_proj`, or GPT-2's `attn.c_proj`."""
    inside = {n for n in layers if "Attention" in type(model.get_submodule(n.rpartition(".")[0])).__name__}
    names = set()
    for name in inside:
        *_, parent, leaf = name.split(".")
        names.add(leaf if _matches(leaf, layers) <= inside else f"{parent}.{leaf}")
    return sorted(names)


def _matches(target: str, layers: list[str]) -> set[str]:
    return {name for name in layers if f".{name}".endswith(f".{target}")}
