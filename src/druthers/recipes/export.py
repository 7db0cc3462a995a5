"""`druthers export`: an adapter in the form that a server takes."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from druthers.errors import InputError, require, require_extra
from druthers.files import NewFolder, PathLike
from druthers.records import ADAPTER_FILES, Result
from druthers.training.settings import PRECISIONS

FORMATS = ("merged", "vllm", "gguf")
CONVERTER, WEIGHTS = "convert_hf_to_gguf.py", "model.gguf"
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Training and sampling switch thinking off, so a server must too unless it is asked.
NO_THINKING = "{%- set enable_thinking = enable_thinking | default(false) -%}"


class ExportResult(Result):
    out: str
    format: str
    model: str
    files: list[str]
    commands: list[str]  # that serve it


def export(
    adapter: PathLike,
    *,
    out: PathLike,
    format: str = "merged",
    model: PathLike | None = None,
    precision: str | None = None,
) -> ExportResult:
    """Write a merged model, an adapter for vLLM, or a GGUF file with a Modelfile, with the chat template."""
    require(format in FORMATS, "--format", format, f"one of {', '.join(FORMATS)}")
    require(precision in (None, *PRECISIONS), "--precision", precision, f"one of {', '.join(PRECISIONS)}")
    require(format != "vllm" or precision is None, "--precision", precision, "it only with merged or gguf")
    config = _adapter_config(Path(adapter))
    rewards, name = (
        config.get("task_type") == "SEQ_CLS",
        os.fspath(model or config.get("base_model_name_or_path") or ""),
    )
    require(format == "merged" or not rewards, "--format", format, "merged for a reward model")
    if not name:
        raise InputError(adapter, "it does not name its base model", "Give that as --model")
    folder, converter = NewFolder(out), _converter() if format == "gguf" else ""
    require_extra("train")
    from druthers.models.loading import LocalModel
    from druthers.training.ollama import modelfile

    local, place = LocalModel(name, os.fspath(adapter), rewards), shlex.quote(os.fspath(out))
    with folder.staged() as scratch:
        if format == "vllm":
            rank = _copy_for_vllm(local, config, scratch)
            modules = f"--lora-modules tuned={place} --chat-template {place}/chat_template.jinja"
            commands = [f"vllm serve {shlex.quote(name)} --enable-lora --max-lora-rank {rank} {modules}"]
        elif format == "merged":
            _merge(local, precision or "fp32", scratch)
            commands = [] if rewards else [f"vllm serve {place}"]
        else:
            _convert(local, converter, precision or "fp16", scratch / WEIGHTS)
            (scratch / "Modelfile").write_text(modelfile(local.chat, WEIGHTS), encoding="utf-8")
            commands = [
                f"llama-server --model {place}/{WEIGHTS}",
                f"ollama create tuned -f {place}/Modelfile",
            ]
    return ExportResult(
        os.fspath(out), format, name, sorted(file.name for file in Path(out).iterdir()), commands
    )


def _adapter_config(adapter: Path) -> dict[str, Any]:
    if missing := [name for name in ADAPTER_FILES if not (adapter / name).is_file()]:
        raise InputError(adapter, f"no {missing[0]} here", "Give a folder from `druthers train`")
    try:
        return msgspec.json.decode((adapter / ADAPTER_FILES[0]).read_bytes(), type=dict)
    except msgspec.DecodeError as error:
        raise InputError(adapter / ADAPTER_FILES[0], str(error), "Restore it, or train again") from None


def _save_tokenizer(local: Any, folder: Path) -> None:
    tokenizer = local.chat.tokenizer
    if isinstance(template := tokenizer.chat_template, str) and "enable_thinking" in template:
        tokenizer.chat_template = NO_THINKING + template
    tokenizer.save_pretrained(folder)


def _copy_for_vllm(local: Any, config: dict[str, Any], folder: Path) -> int:
    if config.get("use_dora") or config.get("modules_to_save") or config.get("peft_type") != "LORA":
        raise InputError(local.adapter, "vLLM takes only plain LoRA adapters", "Use --format merged")
    local.check_adapter()  # vLLM loads one that does not fit, and the base model then answers
    for name in ADAPTER_FILES:
        shutil.copy(Path(local.adapter, name), folder)
    _save_tokenizer(local, folder)
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    return next((allowed for allowed in VLLM_RANKS if allowed >= rank), int(rank))


def _merge(local: Any, precision: str, folder: Path) -> None:
    """Into the float32 base, since a quantised or 16-bit one would round small updates away."""
    import torch

    from druthers.models.devices import DTYPES
    from druthers.models.finding import refusing

    merged = local.load(torch.device("cpu")).to(DTYPES[precision])
    with refusing("--out", "the model cannot be saved", "Free some space, and run the command again"):
        merged.save_pretrained(folder)
    _save_tokenizer(local, folder)


def _converter() -> str:
    require_extra("gguf")
    if not (found := shutil.which(CONVERTER, os.F_OK)):
        remedy = "Install llama.cpp, as conda-forge has it, or put the folder of its source on PATH"
        raise InputError(CONVERTER, "llama.cpp's converter is not on PATH", remedy)
    return found


def _convert(local: Any, converter: str, precision: str, file: Path) -> None:
    with TemporaryDirectory(dir=file.parent) as merged:
        _merge(local, "fp32", Path(merged))
        kind = precision.replace("fp", "f")
        command = [sys.executable, converter, merged, "--outtype", kind, "--outfile", str(file)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2].rstrip(".")
        raise InputError(local.name, f"llama.cpp cannot convert it ({said:.200})", "Try a newer llama.cpp")
