"""The commands that make and export an adapter."""

from typing import Annotated, Any

from typer import Argument, Context, Option

from druthers.cli.app import (
    AsJson,
    ChatTemplate,
    Model,
    OutFolder,
    Seed,
    app,
    call,
)

LOSS, RUN, MEMORY, LORA, CHECKS = "Loss", "Steps", "Memory", "Adapter", "Validation"


def option(panel: str, text: str, default: str | bool = True, *names: str) -> Any:
    return Option(*names, help=text, show_default=default, rich_help_panel=panel)


@app.command(epilog="Example: druthers train data --model HuggingFaceTB/SmolLM2-135M-Instruct --out adapter")
def train(
    context: Context,
    data: Annotated[str, Argument(help="A built folder, or a file of pairs or of answers.")],
    model: Model,
    out: OutFolder,
    adapter: Annotated[
        str | None, option(LORA, "Go on from this adapter, which is then the reference.")
    ] = None,
    loss: Annotated[
        str,
        option(
            LOSS, "dpo, robust, ipo, hinge, apo-zero, length-desensitised, simpo, orpo, kto, sft or reward."
        ),
    ] = "dpo",
    beta: Annotated[float | None, option(LOSS, "Higher stays nearer the reference.", "0.1; simpo 2")] = None,
    label_smoothing: Annotated[
        float | None, option(LOSS, "The share of preferences that are wrong.", "0; robust 0.1")
    ] = None,
    length_weight: Annotated[
        float | None, option(LOSS, "Of the longer answer's extra tokens.", "0.5")
    ] = None,
    gamma: Annotated[float | None, option(LOSS, "SimPO's target margin.", "0.5")] = None,
    sft_weight: Annotated[
        float | None, option(LOSS, "The weight of the chosen answers' own loss.", "0")
    ] = None,
    desirable_weight: Annotated[float | None, option(LOSS, "KTO's weight of a good row.", "balanced")] = None,
    undesirable_weight: Annotated[
        float | None, option(LOSS, "KTO's weight of a bad row.", "balanced")
    ] = None,
    chat_template: ChatTemplate = None,
    learning_rate: Annotated[float, option(RUN, "At its peak.")] = 2e-4,
    schedule: Annotated[str, option(RUN, "linear, cosine or constant.")] = "linear",
    warmup: Annotated[float, option(RUN, "A number of steps, or a share of them.")] = 0,
    epochs: Annotated[int, option(RUN, "Passes over the data.")] = 1,
    max_steps: Annotated[int | None, option(RUN, "Take this many steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, option(RUN, "A step takes whole prompts until it has this many pairs.")] = 8,
    accumulation: Annotated[int, option(RUN, "Batches to a step.")] = 1,
    curriculum: Annotated[
        bool, option(RUN, "Begin with the widest score gaps.", False, "--curriculum")
    ] = False,
    max_length: Annotated[
        int | None, option(MEMORY, "Longer examples are counted and left out.", "the model's context")
    ] = None,
    token_budget: Annotated[
        int | None, option(MEMORY, "The most tokens in memory at once.", "4096; more for long examples")
    ] = None,
    precision: Annotated[
        str | None, option(MEMORY, "fp32, bf16 or fp16.", "bf16 on a GPU that has it, else fp32")
    ] = None,
    bits: Annotated[int | None, option(MEMORY, "Quantise the base model to 8 or 4.")] = None,
    checkpointing: Annotated[
        bool, option(MEMORY, "Recompute activations, to keep few.", False, "--checkpointing")
    ] = False,
    lora_rank: Annotated[int | None, option(LORA, "The adapter's rank.", "8")] = None,
    lora_alpha: Annotated[float | None, option(LORA, "The adapter is scaled by alpha / rank.", "16")] = None,
    lora_dropout: Annotated[float, option(LORA, "Dropout on the adapter's input.")] = 0.0,
    lora_targets: Annotated[
        list[str] | None, option(LORA, "Such as q_proj,v_proj or all-linear.", "attention projections")
    ] = None,
    validation: Annotated[str | None, option(CHECKS, "Held-out rows.", "a built folder's own")] = None,
    validate_every: Annotated[
        int | None, option(CHECKS, "Steps between validations.", "4 times a run")
    ] = None,
    patience: Annotated[
        int | None, option(CHECKS, "Stop after this many validations with no new best.")
    ] = None,
    keep: Annotated[str | None, option(CHECKS, "last or best.", "last; best with --patience")] = None,
    track: Annotated[str | None, option(CHECKS, "Also send the metrics to tensorboard or wandb.")] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train a LoRA adapter on preferences, on labels, on answers to imitate, or as a reward model."""
    from druthers.cli.printing import show
    from druthers.report.summaries import training_summary

    result = call(context)
    if not as_json:
        show([*training_summary(result), f"Wrote the adapter, metrics.jsonl and report.html to {out}"])


@app.command(epilog="Example: druthers export adapter --format gguf --out tuned")
def export(
    context: Context,
    adapter: Annotated[str, Argument(help="An adapter folder, as train writes.")],
    out: OutFolder,
    format: Annotated[str, Option(help="merged, vllm, or gguf for llama.cpp and Ollama.")] = "merged",
    model: Annotated[
        str | None, Option(help="The base model.", show_default="the one that the adapter names")
    ] = None,
    precision: Annotated[
        str | None, Option(help="fp32, bf16 or fp16.", show_default="fp32; fp16 for gguf")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write an adapter in the form that a server takes."""
    from druthers.cli.printing import show

    result = call(context)
    if not as_json:
        show(
            [
                f"Wrote {', '.join(result.files)} to {out}",
                *(f"To serve it: {each}" for each in result.commands),
            ]
        )
