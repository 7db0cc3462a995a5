"""Finding a model's files in a folder or on the Hub. None of this needs torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HfHubHTTPError
from safetensors import SafetensorError
from transformers import AutoTokenizer

from druthers.errors import InputError
from druthers.models.chat import ChatFormat

UNKNOWN_MODEL = "Give a folder that holds a model, or a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct"


def load_chat(name: str, remedy: str = UNKNOWN_MODEL, chat_template: str | None = None) -> ChatFormat:
    """`chat_template` is Jinja source to use in place of the model's own."""
    with refusing(name, "no tokenizer is found", remedy):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if chat_template is None:
            return ChatFormat(tokenizer)
    tokenizer.chat_template = chat_template
    try:
        return ChatFormat(tokenizer)
    except InputError as error:
        raise InputError("--chat-template", error.cause, "Give a Jinja template over `messages`") from None


def is_out_of_memory(error: Exception) -> bool:
    """By its words, since only CUDA has a class for it."""
    signs = ("out of memory", "can't allocate memory", "Invalid buffer size")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def refusing(name: str, cause: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, HfHubHTTPError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        detail = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(name, f"{cause} ({detail})", remedy) from None
