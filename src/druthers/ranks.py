"""This process's place among those that a launcher such as `accelerate launch` has started."""

import os


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ.get("RANK") or 0) if processes() > 1 else 0


def is_leader() -> bool:
    """The one that writes and prints."""
    return rank() == 0
