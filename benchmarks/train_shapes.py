"""The shapes of data that training is timed on, cut from real prompts and answers."""

import itertools
import json
import random
from pathlib import Path
from typing import NamedTuple


class Shape(NamedTuple):
    prompts: int
    responses: int = 2  # per prompt, with all the pairs among them
    per_step: int = 4  # pairs or rows
    prompt_tokens: int | None = None  # exactly, in place of the real prompt
    answer_tokens: tuple[int, int] = (1, 450)  # only answers of at least the first, cut at the second
    loss: str = "dpo"
    epochs: int = 1
    checkpointing: bool = False
    vocabulary: int | None = None


SHAPES = {
    "one pair per prompt": Shape(8),
    "four responses": Shape(2, responses=4, per_step=6, answer_tokens=(1, 300)),
    "eight responses": Shape(1, responses=8, per_step=28, answer_tokens=(1, 100)),
    "long prompts, short answers": Shape(4, prompt_tokens=700, answer_tokens=(1, 30)),
    "short prompts, long answers": Shape(4, prompt_tokens=10, answer_tokens=(600, 800)),
    "three epochs": Shape(4, epochs=3, answer_tokens=(1, 300)),
    "checkpointing": Shape(4, checkpointing=True),
    "large vocabulary": Shape(4, vocabulary=151_936),
    "SFT": Shape(16, responses=1, loss="sft"),
    "reward model": Shape(12, loss="reward"),
}


def make_rows(folder: Path, tokenizer, shape: Shape, seed: int) -> list[dict]:
    """A prompt with too few answers of its own takes other prompts', which cost the same."""
    chooser, answers = random.Random(seed), {}
    for file in sorted(folder.glob("*_responses.jsonl")):
        for row in map(json.loads, file.read_bytes().splitlines()):
            answers.setdefault(row["prompt"], {})[row["response"].strip()] = None
    prompts = chooser.sample([prompt for prompt in sorted(answers) if len(prompt) < 1500], shape.prompts)
    others = itertools.cycle(
        chooser.sample(pool := [text for each in answers.values() for text in each], len(pool))
    )

    def cut(text: str, tokens: int) -> str:
        return tokenizer.decode(tokenizer.encode(text)[:tokens]).strip()

    rows = []
    for prompt in prompts:
        own, (least, most) = chooser.sample(list(answers[prompt]), len(answers[prompt])), shape.answer_tokens
        fitting = (
            cut(text, most) for text in itertools.chain(own, others) if len(tokenizer.encode(text)) >= least
        )
        texts: dict[str, None] = {}
        while len(texts) < shape.responses:
            texts[next(fitting)] = None
        if shape.prompt_tokens:
            prompt = cut("\n".join([prompt, *itertools.islice(others, 20)]), shape.prompt_tokens)
        question, sides = (
            [{"role": "user", "content": prompt}],
            [[{"role": "assistant", "content": t}] for t in texts],
        )
        if shape.loss == "sft":
            rows += [{"prompt": question, "completion": side} for side in sides]
        else:
            rows += [
                {"prompt": question, "chosen": a, "rejected": b} for a, b in itertools.combinations(sides, 2)
            ]
    return rows
