"""Time `druthers train` beside TRL's trainers, on the same rows of real text.

    python benchmarks/train_speed.py ANSWERS

ANSWERS is a folder of `<policy>_responses.jsonl` files that answer the same prompts, such as
`examples/arena_sample/fresh_draws` of https://github.com/cimo-labs/cje.

Every run is a fresh process with the same model, precision, LoRA, threads and rows per step. The
clock covers tokenising, the reference pass and training, and leaves out imports and model loading.
TRL runs at each of several settings, and its fastest is the one compared. The processes take turns
of a second or two, so that a machine whose speed drifts favours neither.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from train_shapes import SHAPES, make_rows
from turns import Contestant, in_fresh_process, take_turns

MAX_LENGTH = 2048  # above every row, so that neither trainer cuts or drops any
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]


def prepare(options, shape, folder):
    """The rows, and the model to train: for a larger vocabulary, a copy with more words."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = make_rows(
        options.answers, tokenizer, shape._replace(prompts=shape.prompts * options.scale), options.seed
    )
    if not shape.vocabulary:
        return rows, options.model
    model = AutoModelForCausalLM.from_pretrained(options.model)
    model.resize_token_embeddings(shape.vocabulary, mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return rows, folder


def run_druthers(rows, model, shape, precision, out, max_length=MAX_LENGTH, **more):
    import druthers

    options = {
        "loss": shape.loss,
        "epochs": shape.epochs,
        "checkpointing": shape.checkpointing,
        "precision": precision,
    }
    result = druthers.train(
        rows, model=model, out=out, batch_size=shape.per_step, max_length=max_length, **options, **more
    )
    assert result.pairs == len(rows)
    return result.seconds


def run_trl(rows, model, shape, precision, out, batch, max_length=MAX_LENGTH, **more):
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import (
        AutoModelForCausalLM,
        AutoModelForSequenceClassification,
        AutoTokenizer,
        PrinterCallback,
    )

    kind = {"dpo": "DPO", "kto": "KTO", "sft": "SFT", "reward": "Reward"}[shape.loss]
    config = getattr(trl, f"{kind}Config")(
        out,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=shape.per_step // batch,
        num_train_epochs=shape.epochs,
        learning_rate=2e-4,
        max_length=max_length,
        use_cpu=not torch.cuda.is_available(),
        bf16=precision == "bf16",
        activation_checkpointing=shape.checkpointing,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({"precompute_ref_log_probs": True} if kind in ("DPO", "KTO") else {}),
        **more,
    )
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if kind == "Reward":
        weights = AutoModelForSequenceClassification.from_pretrained(model, dtype=dtype, num_labels=1)
    else:
        weights = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    tokenizer, dataset = AutoTokenizer.from_pretrained(model), Dataset.from_list(rows)
    lora = LoraConfig(
        task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM", r=8, lora_alpha=16, target_modules=TARGETS
    )
    started = time.perf_counter()
    trainer = getattr(trl, f"{kind}Trainer")(
        weights, args=config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert weights.is_activation_checkpointing == shape.checkpointing
    return time.perf_counter() - started


def measured(run, *arguments, **settings):
    import bitsandbytes  # noqa: F401  PEFT would import it, for both trainers, once the clock runs

    with tempfile.TemporaryDirectory() as out:
        return run(*arguments, out, **settings)


def compare(name, options, folder):
    shape = SHAPES[name]
    rows, model = in_fresh_process(partial(prepare, options, shape, folder))
    print(f"\n{name}: {len(rows)} rows, {options.threads} threads")
    job = rows, model, shape, options.precision
    contestants = {"druthers": Contestant(partial(measured, run_druthers, *job), 1)}
    for n in options.trl:
        contestants[f"TRL, {n} a batch"] = Contestant(partial(measured, run_trl, *job, batch=n), 2)
    report_results(take_turns(contestants))


def report_results(results):
    for label, (seconds, peak) in results.items():
        print(f"  {label:20}{seconds:7.1f} s{peak:6.2f} GiB")
    ours, *theirs = results.values()
    speed, memory = min(theirs)[0] / ours[0], ours[1] / min(peak for _, peak in theirs)
    print(f"  {speed:.2f}× TRL's best speed, with {memory:.2f}× its least memory", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0, help="picks the prompts")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of prompts")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--trl", nargs="+", type=int, default=[1], help="TRL batch sizes; on a CPU, 1 is fastest"
    )
    given = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": str(given.threads), "TQDM_DISABLE": "1"}
    for shape_name in given.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            compare(shape_name, given, scratch)
