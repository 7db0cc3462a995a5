"""Teacher forcing on a server, which echoes the text that it is sent with each token's log-probability.

Many servers answer such a request with something else, and with no error. So a server must pass a trial
first, and every reply must match the tokens sent.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from druthers.errors import InputError
from druthers.models.chat import ChatFormat, Tokens
from druthers.models.served import CallFailed, Server
from druthers.progress import notice
from druthers.records import ADAPTER_FILES, Row

PLACEHOLDER = -9999  # vLLM's floor
# The two part where the next token is plain to any model, so that noise cannot change its first choice.
TRIAL_PROMPT, TRIAL_ANSWERS = "Count to nine.", ("1, 2, 3, 4, 5, 6, 7, 8", "1, 2, 3, 4, 5, 6 bananas")
ELSEWHERE = "Use a server that echoes log-probabilities, such as vLLM or Fireworks, or the model's own files"


class Echoed(NamedTuple):
    id: int | None
    text: str | None
    logprob: float | None
    likeliest: str | None  # the token that the model would have put there


class Echo:
    def __init__(self, server: Server, chat: ChatFormat) -> None:
        self._server, self._tokenizer = server, chat.tokenizer
        trials = [chat.tokenize_generated(TRIAL_PROMPT, answer, finished=True)[0] for answer in TRIAL_ANSWERS]
        faults = []
        # Ids leave nothing to the server's tokenizer. Given text, it may add a second opening token.
        for self._form in ("ids", "text", "text after the opening token"):
            try:
                echoes = [self._response_echo(tokens, retries=2) for tokens in trials]
                break
            except CallFailed as error:
                faults.append(str(error))
        else:
            raise InputError(server.url, f"it cannot score a given answer: {faults[1]}", ELSEWHERE)
        parting = len(commonprefix([tokens.ids[tokens.start :] for tokens in trials]))
        if len({echo[parting].likeliest for echo in echoes}) > 1:  # a choice cannot depend on what follows
            raise InputError(server.url, "its log-probabilities are shifted by one token", ELSEWHERE)
        _warn_of_a_changed_head(server)
        self.trial_logprobs = [token.logprob or 0 for echo in echoes for token in echo]

    def logprob(self, tokens: Tokens) -> float:
        """Raises `CallFailed` unless every token of the response has a real value."""
        return sum(token.logprob or 0 for token in self._response_echo(tokens))

    def _response_echo(self, tokens: Tokens, retries: int | None = None) -> list[Echoed]:
        # One new token, because to some servers none is an error and to others it means no limit.
        request: Row = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 1}
        if self._form == "ids":
            request |= {"prompt": tokens.ids, "return_token_ids": True}
        else:
            request["prompt"] = self._text(tokens.ids[self._form != "text" :])
        reply = self._server.post("/completions", request, retries)
        try:
            echo, counted = _read_echo(reply)
        except AttributeError, LookupError, TypeError:
            raise CallFailed("unreadable", "the reply holds no log-probabilities of the text sent") from None
        wanted = tokens.ids[tokens.start :]
        if len(echo) < max(len(wanted), 2):
            raise CallFailed(
                "unreadable", "it ignores `echo`, and gives no log-probabilities of the text sent"
            )
        if counted != len(tokens.ids) or not self._matches(echo, tokens):
            raise CallFailed(
                "unreadable", "its tokens are shifted or are not those sent, as when --tokenizer is wrong"
            )
        response = [echo[index - len(tokens.ids)] for index in tokens.select_targets(range(len(tokens.ids)))]
        if not all(isinstance(t.logprob, int | float) and PLACEHOLDER < t.logprob <= 0 for t in response):
            raise CallFailed("unreadable", "a token's log-probability is missing, positive or a placeholder")
        return response

    def _matches(self, echo: list[Echoed], tokens: Tokens) -> bool:
        """By id where there are ids, since servers garble the text of partial characters."""
        if echo[-1].id is not None:
            return tuple(token.id for token in echo) == tokens.ids
        if self._form == "ids" and len(echo) == len(tokens.ids):
            return True
        # From the answer's header on, so that there are words to compare in any language.
        sent = [self._text([id_]).strip() for id_ in tokens.ids[max(tokens.start - 3, 0) :][-len(echo) :]]
        got = [(token.text or "").strip().lstrip("Ġ▁") for token in echo[-len(sent) :]]
        words = [
            mine == theirs
            for mine, theirs in zip(sent, got, strict=True)
            if mine.isascii() and mine.isalnum()
        ]
        return all(words) and (bool(words) or len(echo) == len(tokens.ids))

    def _text(self, ids: Any) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _warn_of_a_changed_head(server: Server) -> None:
    """vLLM lists an adapter with its folder. On another machine, the adapter may be of any kind."""
    with suppress(AttributeError, LookupError, TypeError):
        adapters = {model["id"]: model["root"] for model in server.look("/models")["data"] if model["parent"]}
        config = Path(adapters[server.name], ADAPTER_FILES[0])
        if not config.is_file() or b"lm_head" in config.read_bytes():
            notice(
                f"{server.name} is an adapter. If it changes `lm_head`, as none from `druthers train` does, "
                "vLLM leaves that change out of these values. Score such an adapter locally."
            )


def _read_echo(reply: Row) -> tuple[list[Echoed], int]:
    """The tokens of the text sent, and how many the server says that there were."""
    usage, choice = reply.get("usage") or {}, reply["choices"][0]
    if reply.get("prompt"):  # Together keeps them apart from the new token
        echo = list(_tokens(reply["prompt"][0]["logprobs"]))
    else:
        echo = list(_tokens(choice["logprobs"]))
        echo = echo[: max(0, len(echo) - usage.get("completion_tokens", 1))]
    if len(ids := choice.get("prompt_token_ids") or ()) == len(echo):
        echo = [token._replace(id=id_) for token, id_ in zip(echo, ids, strict=True)]
    return echo, usage.get("prompt_tokens", len(echo))


def _tokens(logprobs: Row) -> Iterator[Echoed]:
    if "content" in logprobs:
        for entry in logprobs["content"]:
            top = {choice["token"]: choice["logprob"] for choice in entry.get("top_logprobs") or ()}
            yield Echoed(entry.get("token_id"), entry["token"], entry["logprob"], _likeliest(top))
        return
    columns = (logprobs.get(name) for name in ("token_ids", "tokens", "token_logprobs", "top_logprobs"))
    for id_, text, logprob, top in zip_longest(*(each if type(each) is list else () for each in columns)):
        yield Echoed(id_, text, logprob, _likeliest(top))


def _likeliest(top: dict[str, float] | None) -> str | None:
    return max(top, key=top.__getitem__) if top else None
