"""From what `--judge` says to a judge. A model's own files say which kind it is."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from druthers.errors import InputError, require, require_extra
from druthers.files import PathLike
from druthers.judges.checker import Checker, checker_in_file
from druthers.judges.kinds import Judge
from druthers.judges.llm import PairwiseJudge, RubricJudge
from druthers.judges.rubric import read_rubric
from druthers.judges.rules import RULES
from druthers.models.served import is_served
from druthers.models.speaking import named_model, speaker

Named = PathLike | Callable[..., Any]
Judges = Named | Iterable[Named]

REPLY_TOKENS = 1024
KINDS = (
    "Give path.py:function, regex:PATTERN, schema:FILE, exact:FIELD, tool_call:FIELD, "
    "a model's folder or Hub id, or NAME@URL"
)


class Options(NamedTuple):
    """For language models."""

    rubric: PathLike | None = None
    pairwise: bool = False
    max_new_tokens: int | None = None
    concurrency: int | None = None


def listed(judges: Judges | None) -> list[Named]:
    return [judges] if isinstance(judges, str | os.PathLike) or callable(judges) else list(judges or ())


def is_model(name: str) -> bool:
    kind, colon, _ = name.partition(":")
    return not (kind in RULES and colon) and (is_served(name) or not re.search(r"\.py(:|$)", name))


@contextmanager
def opened(judges: Judges, options: Options) -> Iterator[list[Judge]]:
    """Checked, but with no weights loaded."""
    for option, count in (
        ("--max-new-tokens", options.max_new_tokens),
        ("--concurrency", options.concurrency),
    ):
        require(count is None or count >= 1, option, count, "1 or more")
    with ExitStack() as stack:
        found = [stack.enter_context(_reopenable(judge, options)) for judge in listed(judges)]
        if not found:
            raise InputError("--judge", "no judge is named", KINDS)
        asks = any(isinstance(judge, RubricJudge | PairwiseJudge) for judge in found)
        for option, value in (("--rubric", options.rubric), ("--max-new-tokens", options.max_new_tokens)):
            require(asks or value is None, option, value, "it only when a judge is a language model")
        names = [judge.name for judge in found]
        for place, judge in enumerate(found):
            judge.name += f" #{place + 1}" * (names.count(names[place]) > 1)
        yield found


@contextmanager
def _reopenable(named: Named, options: Options) -> Iterator[Judge]:
    with ExitStack() as stack:
        judge = _open(named, options, stack)
        judge.reopen = partial(_reopenable, named, options)
        yield judge


def _open(judge: Named, options: Options, stack: ExitStack) -> Judge:
    if callable(judge):
        return Checker(judge)
    kind, colon, argument = (name := os.fspath(judge)).partition(":")
    if kind in RULES and colon:
        require(bool(argument), "--judge", name, "something after the colon")
        return RULES[kind](argument)
    if not is_model(name):
        return checker_in_file(name)
    model, adapter = named_model(name)
    if not is_served(name):
        if not (Path(name).is_dir() or re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name)):
            raise InputError("--judge", f"{name} is not a judge", KINDS)
        if network := _network(name, model, adapter):
            return network
    rubric = read_rubric(options.rubric)
    asked = stack.enter_context(speaker(model, adapter, concurrency=options.concurrency))
    asked.name = asked.name if adapter is None else adapter
    llm = (PairwiseJudge if options.pairwise else RubricJudge)(
        asked, rubric, options.max_new_tokens or REPLY_TOKENS
    )
    llm.files = [] if options.rubric is None else [Path(options.rubric)]
    return llm


def _network(name: str, model: str, adapter: str | None) -> Judge | None:
    require_extra("train")
    from druthers.judges.networks import PairRmJudge, RewardJudge
    from druthers.models.loading import LocalModel, is_classifier, is_reward_adapter, read_config
    from druthers.models.pairrm import PairRm
    from druthers.models.reward import RewardModel

    config = read_config(model, KINDS)
    if hasattr(config, "cand1_prefix_id"):
        return PairRmJudge(name, PairRm(model, config))
    if is_reward_adapter(adapter) if adapter else is_classifier(config):
        return RewardJudge(name, RewardModel(LocalModel(model, adapter, rewards=True, encoders=True)))
    return None
