"""Logs of draft-and-revise runs, one run a row: the lab layout and the harness layout."""

import re
from functools import lru_cache
from typing import Any, cast

from msgspec import Raw

from druthers.readers.formats.spans import Entries
from druthers.readers.messages import make_prompt, turns
from druthers.readers.values import as_text, number, structured
from druthers.records import TEN, Row, Sample

# The harness cuts text at these lengths and leaves no marker.
ROUND_TEXT_LIMIT, FIRST_DRAFT_LIMIT = 8_000, 16_000
# It also logs its own troubles among the judge's issues.
HARNESS_MARKERS = ("evaluator parse error", "(parsed from prose")

ROUND_TEXT = re.compile(r"output_r\d+")


def read_rounds(row: Row) -> Entries:
    scores = structured(row.get("wiggum_scores"))
    samples = _harness(row) if isinstance(scores, list) else _lab(row, scores or {})
    return cast(Entries, samples)


def _lab(row: Row, dimensions: Row) -> list[Sample]:
    """Only the first and the last round have a score, and the last is not always one whose text was kept."""
    last = 1
    while row.get(f"output_r{last + 1}") is not None:
        last += 1
    if (stated := row.get("wiggum_rounds")) != last:
        last = max(last, min(int(number(stated) or 0), 2**30))
    final, first_dimensions = row.get("final_score"), dimensions.get("r1")
    first = row.get("wiggum_r1_score", final if last == 1 else None)
    last_dimensions = dimensions.get(f"r{last}") if last > 1 else None
    draft = _round(row, row.get("output_r1"), first, first_dimensions, last_dimensions)
    if last == 1:
        return [draft]
    return [draft, _next(draft, last, row.get(f"output_r{last}"), final, last_dimensions, row)]


def _harness(row: Row) -> list[Sample]:
    first, *later = log = structured(row.get("wiggum_eval_log")) or [{}]
    text, limit = first.get("content"), ROUND_TEXT_LIMIT
    if text is None:  # despite its name, `final_content` is the first draft
        text, limit = row.get("final_content"), FIRST_DRAFT_LIMIT
    usual = next((entry["dims"] for entry in log if entry.get("dims")), None)
    samples = [_round(row, text, first.get("score"), first.get("dims"), usual)]
    for n, entry in enumerate(later, 2):
        samples.append(
            _next(samples[-1], n, entry.get("content"), entry.get("score"), entry.get("dims"), row)
        )
    for sample, entry in zip(samples, log, strict=True):
        if sample.feedback and sample.drop_reason != "judge_failure":
            issues = (
                f"- {each}" for each in entry.get("issues") or () if not str(each).startswith(HARNESS_MARKERS)
            )
            sample.feedback = "\n".join([entry.get("feedback") or "", *issues]).strip() or sample.feedback
        if isinstance(sample.response, str) and len(sample.response) == limit:
            sample.drop_reason = sample.drop_reason or "truncated"
        limit = ROUND_TEXT_LIMIT
    return samples


def _round(row: Row, text: Any, score: Any, dimensions: Row | None, usual: Row | None) -> Sample:
    """A round that the judge gave no dimensions is taken to be under the run's `usual` rubric."""
    prompt, outcome = row["task"], str(row.get("final", "PASS")).strip().upper()
    if type(prompt) is not str or prompt.isspace() or "system" in row:
        prompt = make_prompt(turns(prompt, "user"), row.get("system"))
    return Sample(
        prompt,
        text if type(text) is Raw else as_text(text),  # type: ignore[arg-type]  # `build` passes it on undecoded
        row,
        {"score": score},
        dimensions or {},
        _judge(row.get("evaluator_model"), *(dimensions or usual or ())),
        TEN,
        str(row.get("task_type") or "unknown"),
        outcome == "PASS",
        "failed_run" if outcome == "ERROR" else None if dimensions else _detect_judge_failure(score),
    )


def _next(
    before: Sample, round_number: int, text: Any, score: Any, dimensions: Row | None, row: Row
) -> Sample:
    sample = _round(row, text, score, dimensions, None)
    sample.round, sample.continues, before.feedback = round_number, True, _request(before.dimensions)
    if not dimensions:
        sample.judge = before.judge
    return sample


def _detect_judge_failure(score: Any) -> str | None:
    return "judge_failure" if number(score) == 0 else None


@lru_cache(maxsize=1024)
def _judge(evaluator: object, *rubric: str) -> str:
    return f"{evaluator} on {', '.join(sorted(rubric))}"


def _request(dimensions: Row) -> str:
    scored = dimensions
    if not {int, float}.issuperset(map(type, dimensions.values())):
        scored = {name: score for name, value in dimensions.items() if (score := number(value)) is not None}
    weakest = sorted(sorted(scored), key=scored.__getitem__)[:2]
    return f"Revise your answer to improve its {' and '.join(weakest) or 'quality'}."
