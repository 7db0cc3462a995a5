"""`druthers sample`: K responses per prompt, from a local or a served model."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from druthers.cluster import Tool, joined
from druthers.errors import InputError, require
from druthers.files import PathLike, claimed
from druthers.inference.rollout import Episode, run_episodes
from druthers.inference.tools import Toolbox
from druthers.judges.bench import Bench
from druthers.judges.naming import Judges, Options, listed, opened
from druthers.models.served import is_served
from druthers.models.speaking import CONCURRENCY, Ask, named_model, speaker
from druthers.models.template_file import read_chat_template
from druthers.progress import notice
from druthers.readers.score_values import Named
from druthers.readers.source import Rows, Source
from druthers.recipes.prompt_sets import offer_tools, parse_prompt_options, read_distinct_prompts
from druthers.recipes.revising import Draft, Writer, revised
from druthers.records import Missing, Result, Row, Usage, digest
from druthers.resuming import ResumableFile
from druthers.urls import with_urls

MAX_TURNS = 10


class SampleResult(Result, kw_only=True):
    out: str
    policy: str
    prompts: int
    samples: int
    truncated: int
    failed_calls: dict[str, int]  # by cause; a failed sample has no row
    revisions: int
    usage: Usage
    judge_usage: Usage | None
    cached: int  # results that an earlier run had saved
    tool_calls: int = 0
    tool_errors: int = 0  # calls whose result is an exception


@with_urls
def sample(
    prompts: Source,
    *,
    model: PathLike,
    out: PathLike,
    n: int = 1,
    adapter: PathLike | None = None,
    policy: str | None = None,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    tools: PathLike | None = None,
    max_turns: int | None = None,
    chat_template: PathLike | None = None,
    field: Named = None,
    score_scope: str = "turn",
    revise: int = 0,
    judge: Judges | None = None,
    rubric: PathLike | None = None,
    batch_size: int | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    ray: str | None = None,
) -> SampleResult:
    """Write `n` samples for each distinct prompt. A killed run resumes where it stopped.

    With `tools`, each sample is an episode, in which the functions of that file run until the model answers.
    """
    counts = {
        "-n": n,
        "--max-new-tokens": max_new_tokens,
        "--max-turns": max_turns,
        "--batch-size": batch_size,
        "--concurrency": concurrency,
    }
    for option, count in counts.items():
        require(count is None or count >= 1, option, count, "1 or more")
    require(0 <= temperature < float("inf"), "--temperature", temperature, "0 (greedy) or more")
    critics, (name, adapter) = listed(judge), named_model(model, adapter)
    require(
        revise >= 0 and bool(revise) == bool(critics), "--revise", revise, "1 or more together with --judge"
    )
    require(rubric is None or bool(revise), "--rubric", rubric, "it only with --revise")
    for option, value in (("--batch-size", batch_size), ("--chat-template", chat_template)):
        require(value is None or not is_served(name), option, value, "it only with a local model")
    require(max_turns is None or tools is not None, "--max-turns", max_turns, "it only with --tools")
    require(tools is None or not revise, "--tools", "using it with --revise", "one or the other")
    rows, template = Rows(prompts), read_chat_template(chat_template)
    distinct = read_distinct_prompts(rows, parse_prompt_options(field, score_scope))
    toolbox = None if tools is None else Toolbox(Path(tools))
    if toolbox:
        distinct = [offer_tools(source, toolbox.schemas, toolbox.functions) for source in distinct]
    policy = policy or ("revised" if revise else "base" if adapter is None else "tuned")
    with ExitStack() as stack:
        judges = (
            stack.enter_context(opened(critics, Options(rubric, concurrency=concurrency))) if revise else []
        )
        option_files = [Path(path) for path in (tools, chat_template) if path]
        judge_files = [path for critic in judges for path in critic.files]
        file = ResumableFile(out, [*rows.files, *option_files, *judge_files])
        stack.enter_context(claimed(out))
        cluster, reopen = (
            stack.enter_context(joined(ray)),
            partial(speaker, name, adapter, batch_size, concurrency, template),
        )
        bench, speaking = Bench(judges, file, cluster), stack.enter_context(reopen())
        require(not bench.compares, "--judge", bench.name, "one that scores an answer alone")
        drafts, draw_counts = [], Counter[str]()
        for source in distinct:
            ask, prompt_id = Ask(source.prompt, max_new_tokens, temperature), source.prompt_id
            if cause := speaking.misfit(ask):
                raise InputError(source.location, cause, "Shorten the prompt or lower --max-new-tokens")
            for critic in judges:
                critic.seen(replace(source, fields=source.fields | {"response": "", "finish_reason": "stop"}))
            for draw in range(draw_counts[prompt_id], draw_counts[prompt_id] + n):
                about = {"prompt_id": prompt_id, "policy": policy, "model": speaking.name, "draw_idx": draw}
                about |= {"temperature": temperature} | ({"adapter": adapter} if adapter else {})
                own_seed = int(digest([seed, prompt_id, draw]), 16)
                drafts.append(Draft(source, source.fields | about, ask._replace(seed=own_seed)))
            draw_counts[prompt_id] += n
        writer = Writer(speaking, file.of(speaking.paid))
        if cluster:
            writer.work = cluster.spread(
                Tool(reopen, "replies", not speaking.paid), attrgetter("prompt"), speaking.usage
            )

        def generate(asks: Sequence[Ask], turn_number: int) -> list[Row | Missing]:
            return writer.replies(asks, f"Sampling {policy}" + (f", turn {turn_number}" if toolbox else ""))

        episodes = [Episode(draft.ask, draft.row) for draft in drafts]
        run_episodes(episodes, generate, toolbox, max_turns or MAX_TURNS, concurrency or CONCURRENCY)
        if tool_errors := [error for episode in episodes for error in episode.tool_errors]:
            notice(
                f"Tool calls that raised an exception: {len(tool_errors):,}, such as {tool_errors[0]!r:.200}"
            )
        drafts = _answered(drafts, [episode.to_reply() for episode in episodes])
        made = revised(drafts, writer, bench, revise) if revise else [draft.row for draft in drafts]
        file.finish(made)
    return SampleResult(
        out=str(file.path),
        policy=policy,
        prompts=len(distinct),
        samples=len(made),
        truncated=sum(row["finish_reason"] != "stop" for row in made),
        failed_calls=dict(writer.failures + bench.failures),
        revisions=sum(len(row.get("drafts", ())) for row in made),
        usage=speaking.usage,
        judge_usage=bench.usage if revise else None,
        cached=file.reused,
        tool_calls=sum(episode.call_count for episode in episodes),
        tool_errors=len(tool_errors),
    )


def _answered(drafts: list[Draft], replies: list[Row | Missing]) -> list[Draft]:
    both = list(zip(drafts, replies, strict=True))
    if failed := [(draft.source.location, reply) for draft, reply in both if isinstance(reply, Missing)]:
        place, (_, detail) = failed[0]
        if len(failed) == len(drafts):
            raise InputError(place, f"no prompt was answered, from this one on ({detail})", "Check the model")
        notice(f"{place}: no answer ({detail}). {len(failed):,} samples are missing; a rerun asks again.")
    return [draft._replace(row=draft.row | reply) for draft, reply in both if not isinstance(reply, Missing)]
