"""A step's peak memory on a model of Llama-3.2-1B's shape: `python benchmarks/train_memory.py ANSWERS`.

The weights are random, and stored in bf16 as the real ones are. The step is one pair: a prompt of 512 tokens
and two answers of 500. The figure is the whole process's peak resident memory, loading included,
or on a GPU the most that was allocated there.
"""

import argparse
import resource
import tempfile
from functools import partial
from pathlib import Path

from random_models import save_random_model
from train_shapes import Shape, make_rows
from turns import in_fresh_process

SAVERS = {"precision": "bf16", "checkpointing": True}
SETTINGS = {"8-bit": SAVERS | {"bits": 8}, "4-bit": SAVERS | {"bits": 4}, "unquantised": SAVERS}


def prepare(answers, folder):
    tokenizer = save_random_model("Llama-3.2-1B", folder)
    return make_rows(answers, tokenizer, Shape(1, prompt_tokens=512, answer_tokens=(500, 500)), seed=0)


def step(rows, model, options):
    import druthers

    with tempfile.TemporaryDirectory() as out:
        result = druthers.train(
            rows, model=model, out=out, batch_size=1, accumulation=8, lora_dropout=0.15, **options
        )
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    on_gpu = result.history[-1].peak_megabytes * 1e6
    return result.trainable_parameters, (on_gpu if result.device == "cuda" else resident) / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        pairs = in_fresh_process(partial(prepare, parser.parse_args().answers, scratch))
        for name, settings in SETTINGS.items():
            print(
                "{:14}{:,} parameters{:6.2f} GB".format(
                    name, *in_fresh_process(partial(step, pairs, scratch, settings))
                ),
                flush=True,
            )
