"""A built folder's dataset card, and the index that LLaMA-Factory needs."""

import json
from pathlib import Path

from druthers.datasets.folder import CARD, CARD_MARK, DATASETS, SPLIT_FOLDERS, TRAINER_INDEX
from druthers.datasets.results import BuildResult
from druthers.datasets.settings import Settings
from druthers.datasets.shapes import Standard
from druthers.records import Row
from druthers.report.pages import render


def write_card(
    folder: Path, result: BuildResult, shape: Standard, settings: Settings, has_episodes: bool
) -> None:
    """An empty file is left out, because listing one makes `load_dataset` fail."""
    files = {
        name: {
            split: SPLIT_FOLDERS[split] + name + settings.suffix
            for split, counts in result.rows.items()
            if counts[name]
        }
        for name in sorted(DATASETS, key=lambda name: name != "dpo")
    }
    files = {name: splits for name, splits in files.items() if splits}
    examples = shape.examples()
    features = {} if shape.regular else {name: list(map(_feature, examples[name].items())) for name in files}
    card = render(
        "card.md",
        result=result,
        files=files,
        examples=examples,
        has_episodes=has_episodes,
        features=features,
        settings=settings,
        mark=CARD_MARK,
    )
    (folder / CARD).write_text(card + "\n", encoding="utf-8")
    if result.format == "llama-factory":
        index = {
            name if split == "train" else f"{name}_{split}": _sharegpt_entry(name, path)
            for name, splits in files.items()
            for split, path in splits.items()
            if name != "reward"  # it holds bad answers too, and this trainer would imitate them
        }
        (folder / TRAINER_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _feature(column: tuple[str, object]) -> Row:
    name, value = column
    if isinstance(value, list):
        return {"name": name, "list": "json"}
    return {"name": name, "dtype": {str: "string", float: "float64", bool: "bool", dict: "json"}[type(value)]}


def _sharegpt_entry(name: str, path: str) -> Row:
    columns = {"messages": "conversations", "system": "system", "tools": "tools"}
    entry: Row = {"file_name": path, "formatting": "sharegpt", "columns": columns}
    if name == "dpo":
        entry |= {"ranking": True, "columns": columns | {"chosen": "chosen", "rejected": "rejected"}}
    if name == "kto":
        entry["columns"] = columns | {"kto_tag": "kto_tag"}
    return entry
