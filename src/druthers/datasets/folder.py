"""The files of a built folder, and what tells one from a folder that holds a user's own."""

from pathlib import Path

from druthers.errors import InputError
from druthers.readers.source import data_files

DATASETS = ("sft", "dpo", "kto", "reward", "trajectory")
SPLIT_FOLDERS = {"train": "", "validation": "validation/"}
CARD, TRAINER_INDEX = "README.md", "dataset_info.json"
CARD_MARK = "<!-- Written by `druthers build`, which replaces this file when it runs again. -->"

DATA_FILES = [
    folder + name + suffix
    for folder in SPLIT_FOLDERS.values()
    for name in DATASETS
    for suffix in (".jsonl", ".parquet")
]
SHARED_FILES = [*DATA_FILES, CARD, TRAINER_INDEX]
FILES = [*SHARED_FILES, "dropped.jsonl", "report.html"]  # these two name the user's own files


def is_built(folder: Path) -> bool:
    return (folder / CARD).is_file() and CARD_MARK.encode() in (folder / CARD).read_bytes()


def require_replaceable(folder: Path) -> None:
    if not is_built(folder):
        for path in (folder / name for name in SHARED_FILES if (folder / name).exists()):
            raise InputError(
                path, "build would replace this file, and did not write it", "Choose another --out"
            )


def log_files(folder: Path) -> list[Path]:
    """Without earlier builds' output, which would otherwise be read back as a log."""
    found = data_files(folder)
    built = {parent for parent in {path.parent for path in found} if is_built(parent)}
    written = {parent / name for parent in built for name in FILES}
    return [path for path in found if path not in written]
