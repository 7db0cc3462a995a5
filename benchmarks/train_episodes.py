"""Time DPO and KTO on real agent episodes beside TRL: `python benchmarks/train_episodes.py LOG`.

LOG is a file of `historical_trajectories/` in https://github.com/sierra-research/tau-bench. Both trainers get
the rows that `build` makes of the same random tasks, with the example's chat template. The clock, the
processes and their turns are those of train_speed.py. TRL cannot mask tool results and user turns, so its
loss covers them too. Tasks with an episode over --max-length are not drawn, since TRL would cut it.
"""

import argparse
import json
import os
import random
import tempfile
from functools import partial
from pathlib import Path

from train_shapes import Shape
from train_speed import measured, report_results, run_druthers, run_trl
from turns import Contestant, in_fresh_process, take_turns

TEMPLATE = Path(__file__).parents[1] / "examples/agent/chat_template.jinja"
READ_OPTIONS = {
    "field": {"messages": "traj", "group": "task_id"},
    "score": "reward",
    "score_scope": "episode",
}
MIN_TRL_BATCH = {"dpo": 1, "kto": 2}


def prepare_inputs(options, directory):
    """Save the model in `directory`, and return each loss's rows."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import druthers
    from druthers.readers.source import Rows

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = TEMPLATE.read_text()
    tokenizer.save_pretrained(directory)
    depth = {"num_hidden_layers": options.layers} if options.layers else {}
    AutoModelForCausalLM.from_pretrained(options.model, **depth).save_pretrained(directory)

    def count_tokens(episode):
        messages = [message | {"content": message["content"] or ""} for message in episode["traj"]]
        return len(tokenizer.apply_chat_template(messages)["input_ids"])

    tasks = {}
    for _, episode in Rows(options.log):
        tasks.setdefault(episode["task_id"], []).append(episode)
    mixed_tasks = [task for task in tasks.values() if len({episode["reward"] for episode in task}) > 1]
    eligible = [task for task in mixed_tasks if max(map(count_tokens, task)) <= options.max_length]
    episodes = [
        episode for task in random.Random(options.seed).sample(eligible, options.tasks) for episode in task
    ]
    print(f"{options.tasks} of {len(eligible)} tasks; tokens: {list(map(count_tokens, episodes))}")
    druthers.build(episodes, out=Path(directory, "data"), validation=0, **READ_OPTIONS)
    files = {loss: Path(directory, f"data/{loss}.jsonl") for loss in options.losses}
    return {loss: list(map(json.loads, file.read_bytes().splitlines())) for loss, file in files.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only the model's first layers, for a shorter run")
    parser.add_argument("--tasks", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=8192)
    parser.add_argument("--losses", nargs="+", choices=MIN_TRL_BATCH, default=list(MIN_TRL_BATCH))
    parser.add_argument("--seed", type=int, default=0, help="picks the tasks")
    given = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as model_directory:
        for loss_name, rows in in_fresh_process(partial(prepare_inputs, given, model_directory)).items():
            print(f"\n{loss_name}: {len(rows)} rows", flush=True)
            job = rows, model_directory, Shape(given.tasks, per_step=8, loss=loss_name), "fp32"
            limit, batch = {"max_length": given.max_length}, MIN_TRL_BATCH[loss_name]
            contestants = {
                "druthers": Contestant(partial(measured, run_druthers, *job, **limit), 1),
                f"TRL, {batch} a batch": Contestant(
                    partial(measured, run_trl, *job, batch=batch, **limit), 2
                ),
            }
            report_results(take_turns(contestants))
