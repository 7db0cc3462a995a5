"""How fast local `logprobs` is: `python benchmarks/logprobs_speed.py ANSWERS`, a folder of JSONL responses.

The peer is the usual script: length-sorted, padded batches through transformers. Model loading is included.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import druthers
from druthers.readers.source import Rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.inference_mode()
def by_transformers(rows: list[dict], batch_size: int) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, totals, sequences = AutoTokenizer.from_pretrained(MODEL), {}, []
    for n, row in enumerate(rows):
        turns = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        sequences.append(
            (n, len(prompt), [*prompt, *tokenizer.encode(row["response"]), tokenizer.eos_token_id])
        )
    sequences.sort(key=lambda sequence: len(sequence[2]))
    for first in range(0, len(sequences), batch_size):
        batch = sequences[first : first + batch_size]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for *_, each in batch], batch_first=True)
        for (n, start, each), logits in zip(batch, model(ids, use_cache=False).logits, strict=True):
            wanted = torch.tensor(each[start:])
            totals[n] = -torch.nn.functional.cross_entropy(
                logits[start - 1 : len(each) - 1], wanted, reduction="sum"
            )
    return [totals[n].item() for n in range(len(rows))]


def by_druthers(rows: list[dict]) -> list[float]:
    with TemporaryDirectory() as folder:
        out = druthers.logprobs(rows, model=MODEL, out=Path(folder, "out.jsonl")).out
        return [row["base_policy_logprob"] for _, row in Rows(out)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    by_prompt = defaultdict(list)
    for _, row in Rows(parser.parse_args().answers):
        by_prompt[row["prompt"]].append(row)
    groups = list(by_prompt.values())
    shapes = {
        "24 prompts": [group[0] for group in groups[:24]],
        "6 prompts, 4 answers each": [row for group in groups[:6] for row in group],
    }
    by_druthers(groups[0])  # so that neither pays for the imports
    for shape, rows in shapes.items():
        contestants = {f"transformers, batch {n}": lambda rows, n=n: by_transformers(rows, n) for n in (1, 4)}
        values = []
        for name, run in {**contestants, "druthers": by_druthers}.items():
            started = time.perf_counter()
            values.append(run(rows))
            print(f"{shape:28}{name:24}{time.perf_counter() - started:6.1f} s", flush=True)
        np.testing.assert_allclose(values[-1], values[0], rtol=1e-4)
