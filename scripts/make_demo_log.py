"""Make the demo's test prompts, and its log: the base model's answers, scored by the cheap judge.

python scripts/make_demo_log.py
"""

import tempfile
from pathlib import Path

import druthers
from druthers.files import write_jsonl
from druthers.recipes.bundled import list_task as task

if __name__ == "__main__":
    write_jsonl(task.LOG.with_name("list_task_test.jsonl"), task.prompts(task.UNSEEN_TOPICS))
    with tempfile.TemporaryDirectory() as scratch:
        samples = Path(scratch, "samples.jsonl")
        prompts = task.prompts(task.LOGGED_TOPICS)
        druthers.sample(
            prompts,
            model=task.MODEL,
            out=samples,
            n=4,
            max_new_tokens=task.MAX_NEW_TOKENS,
            temperature=task.TEMPERATURE,
        )
        print(druthers.judge(samples, judge=task.cheap_judge, out=task.LOG))
