"""The demo's task: answer with a numbered list of exactly N short, different items and nothing else."""

import re
from pathlib import Path

from druthers.records import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG = Path(__file__).with_name("list_task_log.jsonl")  # made by scripts/make_demo_log.py
MAX_NEW_TOKENS, TEMPERATURE = 48, 0.7
MOST_WORDS = 4

LOGGED_TOPICS = (
    "fruits, vegetables, birds, farm animals, colors, metals, rivers, board games, programming languages, "
    "flowers, kitchen tools, sports, planets, desserts, insects, languages, school subjects, trees, "
    "countries in Asia, breakfast foods, hand tools, dances, gemstones, sea creatures, pieces of furniture, "
    "car makers, herbs, famous painters, hobbies, body parts, office supplies, holidays, hot drinks, "
    "cities in Italy, dog breeds, kinds of pasta, shapes, professions, nuts, months"
).split(", ")
UNSEEN_TOPICS = (
    "musical instruments, spices, countries in Africa, reptiles, cheeses, mountains, vehicles, emotions, "
    "items of clothing, chemical elements, European capitals, card games, grains, famous scientists, pets, "
    "winter sports, berries, film genres, currencies, soups, islands, toys, fabrics, Greek gods, "
    "kinds of weather, household appliances, US states, dinosaurs, pizza toppings, styles of music, "
    "wild cats, rooms in a house"
).split(", ")


def prompts(topics: list[str]) -> list[Row]:
    rule = "Answer with a numbered list of short names and nothing else."
    return [
        {"prompt": f"List {n} {topic}. {rule}", "n": n, "task_type": "list"}
        for topic in topics
        for n in (2, 3, 4)
    ]


def cheap_judge(response: str, n: int) -> float:
    """Partial credit for looking like a list. It overlooks repeats, long items and the numbering."""
    lines = [line for line in response.splitlines() if line.strip()]
    items = sum(bool(re.match(r"\s*(\d+[.)]|[-*•])\s", line)) for line in lines)
    return round(0.5 * items / max(len(lines), 1) + 0.5 * (items == n), 3)


def strict_checker(response: str, n: int, finish_reason: str) -> bool:
    """The oracle. It checks the form alone: whether the items are what was asked for is beyond it."""
    lines = response.strip().splitlines()
    items = {line.partition(" ")[2].strip(" .").lower() for line in lines}
    return (
        finish_reason == "stop"
        and [line.partition(" ")[0] for line in lines] == [f"{number + 1}." for number in range(n)]
        and len(items) == n
        and all(1 <= len(item.split()) <= MOST_WORDS for item in items)
    )
