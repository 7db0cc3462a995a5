"""One way to name a model, and one way to ask it for text, whether it is local or served."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from druthers.errors import InputError, require, require_extra
from druthers.files import PathLike
from druthers.models.served import Server, is_served
from druthers.records import ADAPTER_FILES, Missing, Prompt, Row, Usage

BATCH_SIZE, CONCURRENCY = 64, 8


class Ask(NamedTuple):
    prompt: Prompt
    limit: int  # of new tokens
    temperature: float = 0
    seed: int = 0
    schema: Row | None = None  # of the JSON to answer in


Replies = Iterator[tuple[str, Row | Missing]]  # `response` and `finish_reason`, under each ask's key


class Speaker(Protocol):
    name: str
    paid: bool
    usage: Usage
    special_tokens: list[str]  # as far as they are known

    @property
    def version(self) -> object:
        """Changes with the model, as far as that can be seen."""

    def misfit(self, ask: Ask) -> str | None:
        """Why the ask is too long, where that is known beforehand."""

    def replies(self, asks: Mapping[str, Ask]) -> Replies: ...


def named_model(model: PathLike, adapter: PathLike | None = None) -> tuple[str, str | None]:
    """The model and any adapter. An adapter's folder alone names its base too."""
    name, config = os.fspath(model), Path(model, ADAPTER_FILES[0])
    if is_served(name):
        wanted = "it only with a local model; a server has a name for each adapter"
        require(adapter is None, "--adapter", adapter, wanted)
    elif adapter is None and config.is_file():
        try:
            return str(msgspec.json.decode(config.read_bytes())["base_model_name_or_path"] or name), name
        except ValueError, LookupError, TypeError:
            raise InputError(config, "it does not name a base model", "Train the adapter again") from None
    return name, None if adapter is None else os.fspath(adapter)


@contextmanager
def speaker(
    model: str,
    adapter: str | None = None,
    batch_size: int | None = None,
    concurrency: int | None = None,
    chat_template: str | None = None,
) -> Iterator[Speaker]:
    """No weights load, and nothing is sent, until they are needed."""
    if is_served(model):
        require_extra("served")
        from druthers.models.served_speaker import ServedSpeaker

        with closing(Server(model, concurrency or CONCURRENCY)) as server:
            yield ServedSpeaker(server)
    else:
        require_extra("train")
        from druthers.models.loading import LocalModel
        from druthers.models.local_speaker import LocalSpeaker

        yield LocalSpeaker(LocalModel(model, adapter, chat_template=chat_template), batch_size or BATCH_SIZE)
