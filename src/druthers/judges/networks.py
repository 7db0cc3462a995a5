"""Networks that were trained to judge: reward models and PairRM."""

from collections.abc import Iterator, Mapping
from math import isfinite, tanh

from msgspec.structs import replace

from druthers.judges.kinds import Comparer, Judgement, Pair, Scorer
from druthers.judges.quoting import Defuser
from druthers.models.pairrm import PairRm
from druthers.models.reward import RewardModel
from druthers.records import Missing, Response, Sample, ToolCall, as_transcript, digest

SATURATED = 4  # past this reward, the sigmoid is within 0.02 of 0 or 1


class RewardJudge(Scorer):
    def __init__(self, name: str, model: RewardModel) -> None:
        self._model, self._defused = model, Defuser(model.special_tokens)
        self.name, self.version = f"{name} ({digest(model.version)[:6]})", model.version
        self._saturated: list[bool] = []

    def scores(self, answers: Mapping[str, Sample]) -> Iterator[tuple[str, Judgement | Missing]]:
        texts = {
            key: (answer.prompt, self._escape_response(answer.response)) for key, answer in answers.items()
        }
        for key, reward in self._model.logits(texts):
            if isinstance(reward := _finite(reward), Missing):
                yield key, reward
            else:
                self._saturated.append(abs(reward) > SATURATED)
                yield key, {"score": (1 + tanh(reward / 2)) / 2, "dimensions": {"reward": reward}}

    def _escape_response(self, response: Response) -> Response:
        if isinstance(response, str):
            return self._defused(response)
        return tuple(
            replace(
                turn,
                content=self._defused(turn.content),
                tool_calls=tuple(map(self._escape_call, turn.tool_calls)),
            )
            for turn in response
        )

    def _escape_call(self, call: ToolCall) -> ToolCall:
        return ToolCall(call.id, self._defused(call.name), self._defused(call.arguments))

    def lean(self, first: Judgement, second: Judgement) -> float:
        """Bradley–Terry, on the rewards themselves."""
        return tanh((first["dimensions"]["reward"] - second["dimensions"]["reward"]) / 2)

    def notes(self) -> list[str]:
        if 4 * sum(self._saturated) <= len(self._saturated):
            return []
        return [f"Many rewards of {self.name} give scores near 0 or 1. For `build`, rank with --pairwise."]


class PairRmJudge(Comparer):
    def __init__(self, name: str, model: PairRm) -> None:
        self._model, self._defused = model, Defuser(model.special_tokens)
        self.name, self.version = name, model.version

    def leans(self, pairs: Mapping[str, Pair]) -> Iterator[tuple[str, float | Missing]]:
        """tanh keeps the sign of the two orders' sum, so the verdict is that of their mean logit."""
        for key, (first, second) in pairs.items():
            texts = map(
                self._defused,
                (as_transcript(first.prompt), as_transcript(first.response), as_transcript(second.response)),
            )
            logit = _finite(self._model.logit(*texts))
            yield key, logit if isinstance(logit, Missing) else tanh(logit / 2)

    def notes(self) -> list[str]:
        cut = self._model.truncated
        return [f"PairRM read only the beginning of a text in {cut:,} comparisons."] if cut else []


def _finite(value: float | Missing) -> float | Missing:
    return value if isinstance(value, Missing) or isfinite(value) else Missing("error", f"it gives {value}")
