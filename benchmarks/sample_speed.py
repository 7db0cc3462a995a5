"""Time local `druthers sample` beside transformers' `generate` and its continuous batching.

    python benchmarks/sample_speed.py ANSWERS

ANSWERS is as for train_speed.py, and gives the prompts. All draw 4 answers to each from the whole
distribution, in float32 or on a GPU in bf16. A useful token is one of an answer, not padding after its end.
druthers' clock includes loading the model, and the others' do not. The processes take turns.
"""

import argparse
import json
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

from turns import Contestant, take_turns

DRAWS = 4


def run_druthers(prompts, options):
    import druthers.models.local_speaker

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = druthers.sample(
            [{"prompt": prompt} for prompt in prompts],
            model=options.model,
            n=DRAWS,
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
            out=Path(folder, "samples.jsonl"),
        )
        return result.usage.completion_tokens, time.perf_counter() - started


def run_transformers(prompts, options, batch):
    """With no `batch`, continuous batching. Prompts are sorted by length, which spares padding."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, device_map="auto")
    end, started = tokenizer.eos_token_id, time.perf_counter()
    settings = GenerationConfig(
        max_new_tokens=options.max_new_tokens,
        do_sample=True,
        temperature=options.temperature,
        top_k=0,
        eos_token_id=end,
        pad_token_id=end,
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts for _ in range(DRAWS)]
    ids = sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
    if batch:
        answers = []
        for start in range(0, len(ids), batch):
            inputs = tokenizer.pad({"input_ids": ids[start : start + batch]}, return_tensors="pt").to(
                model.device
            )
            answers += model.generate(**inputs, generation_config=settings)[
                :, inputs["input_ids"].shape[1] :
            ].tolist()
    else:
        blocks = ContinuousBatchingConfig(block_size=32, num_blocks=len(ids) * 10, max_batch_tokens=256)
        written = model.generate_batch(ids, settings, continuous_batching_config=blocks, progress_bar=False)
        answers = [each.generated_tokens for each in written.values()]
    return sum([*answer, end].index(end) for answer in answers), time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--max-new-tokens", type=int, default=160)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0, help="picks the prompts")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[16, 32, 96, 0], help="0 is continuous batching"
    )
    given = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    lines = min(given.answers.glob("*_responses.jsonl")).read_bytes().splitlines()
    pool = sorted({prompt for line in lines if len(prompt := json.loads(line)["prompt"]) < 600})
    chosen = random.Random(given.seed).sample(pool, given.prompts)
    contestants = {"druthers": Contestant(partial(run_druthers, chosen, given), 1)}
    for size in given.batches:
        name = f"generate, {size} a batch" if size else "continuous batching"
        contestants[name] = Contestant(partial(run_transformers, chosen, given, size), 3)
    rates = []
    for name, ((tokens, seconds), peak) in take_turns(contestants).items():
        rates.append(tokens / seconds)
        print(f"{name:24}{tokens:7,} tokens{seconds:7.1f} s{rates[-1]:7.1f} a second{peak:6.2f} GiB")
    print(f"{rates[0] / max(rates[1:], default=rates[0]):.2f}× the best of the others")
