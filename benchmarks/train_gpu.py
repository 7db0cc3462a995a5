"""Time `druthers train` beside TRL on one GPU, in bf16: `python benchmarks/train_gpu.py ANSWERS`.

ANSWERS, the clock and the shapes are those of train_speed.py, with more prompts and at least 8 rows a step.
The weights are random, in the shape of a known model. All runs share a process, after one each to warm up.
"""

import argparse
import gc
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from random_models import MODELS, save_random_model
from train_shapes import SHAPES, make_rows
from train_speed import measured, run_druthers, run_trl

# Every model here has a large vocabulary, or is small to show what launching kernels costs.
TIMED = [name for name, shape in SHAPES.items() if not shape.vocabulary]


def contestants(shape, options):
    found = {f"druthers, budget {n}": partial(run_druthers, token_budget=n) for n in options.budgets}
    for parts in options.trl:
        batch = shape.per_step // parts
        found[f"TRL, {batch} a batch"] = partial(run_trl, batch=batch)
        if options.liger:
            found[f"TRL, {batch} a batch, Liger"] = partial(run_trl, batch=batch, use_liger_kernel=True)
    return found


def compare(name, options, folder, tokenizer, warm_up):
    shape = SHAPES[name]
    shape = shape._replace(
        prompts=shape.prompts * options.scale, per_step=shape.per_step * (1 + (shape.per_step < 8))
    )
    rows = make_rows(options.answers, tokenizer, shape, options.seed)
    print(f"\n{name}: {len(rows)} rows")
    times = {}
    for label, run in contestants(shape, options).items():
        if warm_up:
            measured(run, rows[: 2 * shape.per_step], folder, shape, "bf16")
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        seconds = times[label] = measured(run, rows, folder, shape, "bf16")
        print(f"  {label:28}{seconds:7.2f} s{torch.cuda.max_memory_allocated() / 1e9:6.1f} GB", flush=True)
    ours, theirs = (min(times[each] for each in times if who in each) for who in ("druthers", "TRL"))
    print(f"  {theirs / ours:.2f}× TRL's best speed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", choices=MODELS, default="Llama-3.2-1B")
    parser.add_argument("--seed", type=int, default=0, help="picks the prompts")
    parser.add_argument("--scale", type=int, default=32, help="multiplies the number of prompts")
    parser.add_argument("--shapes", nargs="+", choices=TIMED, default=TIMED)
    parser.add_argument("--budgets", nargs="+", type=int, default=[4096, 16384], help="--token-budget")
    parser.add_argument("--trl", nargs="+", type=int, default=[1, 2], help="TRL's batches in a step")
    parser.add_argument(
        "--liger", action="store_true", help="also with liger-kernel, which must be installed"
    )
    given = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        its_tokenizer = save_random_model(given.model, scratch)
        for place, shape_name in enumerate(given.shapes):
            compare(shape_name, given, scratch, its_tokenizer, warm_up=place == 0)
