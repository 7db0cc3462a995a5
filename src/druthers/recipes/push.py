"""`druthers push`: a built folder or an adapter, to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # the client's own, exported lazily

from druthers.datasets.folder import SHARED_FILES, is_built
from druthers.errors import InputError
from druthers.files import PathLike
from druthers.records import ADAPTER_FILES, CHAT_TEMPLATE_FILE, Result

LOG_IN = "Run `hf auth login`, or set HF_TOKEN to a token that may write there"


class PushResult(Result):
    url: str
    kind: str
    private: bool
    files: list[str]


def push(path: PathLike, repo: str, *, public: bool = False) -> PushResult:
    """Upload in one commit. Only the datasets and their card, or the adapter, leave the machine."""
    folder = Path(path)
    kind, names = (
        ("dataset", SHARED_FILES) if is_built(folder) else ("model", [*ADAPTER_FILES, CHAT_TEMPLATE_FILE])
    )
    files = [name for name in names if (folder / name).is_file() and (folder / name).stat().st_size]
    if kind == "model" and not set(ADAPTER_FILES) <= set(files):
        cause = "this is neither a built folder nor an adapter"
        raise InputError(path, cause, "Give a folder from `druthers build` or `druthers train`")
    if not get_token():
        raise InputError(repo, "there is no Hugging Face token", LOG_IN)
    hub = HfApi()
    try:
        created = hub.create_repo(repo, repo_type=kind, private=not public, exist_ok=True)
        # Creating leaves an existing repository's visibility as it was.
        private = bool(hub.repo_info(created.repo_id, repo_type=kind).private)
        if not private and not public:
            raise InputError(
                repo, "it exists and is public", "Give --public to upload anyway, or another name"
            )
        if private and public:
            raise InputError(
                repo, "it exists and is private", "Leave out --public, or make it public on the Hub"
            )
        hub.upload_folder(
            repo_id=created.repo_id,
            repo_type=kind,
            folder_path=folder,
            allow_patterns=files,
            delete_patterns=names,  # what an earlier push left, such as a split that is now empty
            commit_message="Upload with druthers",
        )
    except HFValidationError as error:
        raise InputError(repo, str(error).rstrip("."), "Give a name such as account/dataset") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        cause = f"the Hub answered {status} ({error.server_message or error.response.reason_phrase})"
        raise InputError(repo, cause, LOG_IN if status in (401, 403) else "Try again later") from None
    except httpx.TransportError as error:
        raise InputError(
            hub.endpoint, f"the Hub cannot be reached ({error})", "Check the connection"
        ) from None
    return PushResult(str(created), kind, private, files)
