"""Finding and loading a local Hugging Face model. Everything cheap to check is checked before the weights."""

import gc
from copy import deepcopy
from logging import ERROR, getLogger
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)
from transformers.utils import logging

from druthers.errors import InputError
from druthers.models.devices import DTYPES, best_device
from druthers.models.finding import UNKNOWN_MODEL, load_chat, refusing
from druthers.models.template_file import read_chat_template
from druthers.progress import notice
from druthers.records import CHAT_TEMPLATE_FILE

_loaded = WeakSet[Any]()
getLogger("bitsandbytes.backends.cpu.ops").setLevel(ERROR)  # it warns of a kernel that is not used here


class LocalModel:
    """A model's configuration and chat format, with its weights on request."""

    def __init__(
        self,
        name: str,
        adapter: str | None = None,
        rewards: bool = False,
        encoders: bool = False,
        chat_template: str | None = None,
    ) -> None:
        """`rewards` asks for a reward head, and `encoders` also allows one on a model that is not causal.

        `chat_template` is Jinja source. By default it is the one that the adapter keeps, if any.
        """
        self.name, self.adapter = name, adapter
        self._kind: Any = AutoModelForSequenceClassification if rewards else AutoModelForCausalLM
        if Path(name, "adapter_config.json").exists():
            remedy = "Name its base model with --model and this folder with --adapter"
            raise InputError(name, "this is an adapter, not a model", remedy)
        if adapter is not None:
            if not Path(adapter, "adapter_config.json").exists():
                raise InputError(
                    adapter, "no adapter_config.json here", "Give a folder from `druthers train`"
                )
            if is_reward_adapter(adapter) != rewards:
                kinds = "a language model" if rewards else "a reward model"
                raise InputError(adapter, f"this is the adapter of {kinds}", "Give one of the other kind")
            saved = PeftConfig.from_pretrained(adapter)
            if saved.is_prompt_learning or getattr(saved, "alora_invocation_tokens", None):
                raise InputError(adapter, "this adapter is no fixed change of weights", "Give a LoRA adapter")
            base = saved.base_model_name_or_path
            if base and Path(base).name != Path(name).name:
                notice(f"The adapter was trained on {base}, and is being applied to {name}.")
        self.config = config = read_config(name)
        if rewards and adapter is None and config.num_labels != 1 and is_classifier(config):
            raise InputError(
                name, f"it has {config.num_labels} outputs", "Name a reward model, which has one"
            )
        if rewards:
            config.num_labels = 1
        with refusing(name, "unknown model", UNKNOWN_MODEL):
            causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
            self.is_decoder = causal and (not rewards or hasattr(self.skeleton(), "score"))
            if not (self.is_decoder or (encoders and is_classifier(config))):
                raise ValueError(
                    f"{config.model_type} is not a causal language model" + " with a reward head" * rewards
                )
        if chat_template is None and adapter is not None and Path(adapter, CHAT_TEMPLATE_FILE).is_file():
            chat_template = read_chat_template(Path(adapter, CHAT_TEMPLATE_FILE))
        self.chat_template = chat_template
        self.chat = load_chat(name, chat_template=chat_template)
        self.context: int = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
        self.vocabulary: int = config.get_text_config().vocab_size

    @property
    def version(self) -> object:
        weights = version_of(self.config, self.name, self.adapter)
        return weights if self.chat_template is None else [weights, self.chat_template]

    def skeleton(self) -> Any:
        """The layers without their weights."""
        with torch.device("meta"):
            return self._kind.from_config(self.config)

    def check_adapter(self) -> None:
        """Refuse one that does not fit, without loading the model's weights."""
        if self.adapter is not None:
            with_adapter(self.skeleton(), self.adapter, low_cpu_mem_usage=True)

    def load(self, device: torch.device | None = None, precision: str = "fp32") -> Any:
        """Frozen and in evaluation mode. Half precision would round a merged adapter away."""
        model = self.load_base(precision, None, device)
        if self.adapter is None:
            return model
        adapted = with_adapter(model, self.adapter)
        return adapted.merge_and_unload() if precision == "fp32" else model.eval()

    def load_base(self, precision: str, bits: int | None, device: torch.device | None = None) -> Any:
        """Frozen, in evaluation mode, and without the adapter."""
        logging.disable_progress_bar()
        if _loaded:
            gc.collect()  # a library's cycle through the stack can hold a model that is done with
        dtype, device, quantisation = DTYPES[precision], device or best_device(), None
        if bits:
            quantisation = BitsAndBytesConfig(bits == 8, bits == 4, bnb_4bit_quant_type="nf4")
        model, missing = self._read(dtype, device, quantisation)
        if bits and device.type == "cpu" and dtype == self.config.dtype:
            # The weights left unquantised keep the whole file mapped, and so in memory. These map it afresh.
            untouched, _ = self._read(dtype, device, None)
            for name, weight in model.named_parameters():
                if weight.is_floating_point():
                    weight.data = untouched.get_parameter(name).data
        if "score.weight" in missing:
            model.score.weight.data.zero_()  # a new reward model has no preference
        _loaded.add(model)
        return model.requires_grad_(False).eval()

    def _read(self, dtype: torch.dtype, device: torch.device, quantisation: Any) -> tuple[Any, set[str]]:
        options = {
            "dtype": dtype,
            "device_map": device,
            "output_loading_info": True,
            "trust_remote_code": False,
        }
        if quantisation:
            options["quantization_config"] = quantisation
        if getattr(self.config, "attn_logit_softcapping", None):  # the other kinds leave the cap out
            options["attn_implementation"] = "eager"
        with refusing(self.name, "the weights cannot be loaded", UNKNOWN_MODEL):
            model, loaded = self._kind.from_pretrained(self.name, config=deepcopy(self.config), **options)
        if lacking := sorted((missing := set(loaded["missing_keys"])) - {"score.weight"}):
            raise InputError(
                self.name, f"its files lack weights such as {lacking[0]}", "Download or save it again"
            )
        return model, missing


def is_reward_adapter(adapter: str) -> bool:
    with refusing(adapter, "the adapter cannot be read", "Train it again"):
        return PeftConfig.from_pretrained(adapter).task_type == "SEQ_CLS"


def read_config(name: str, remedy: str = UNKNOWN_MODEL) -> Any:
    with refusing(name, "unknown model", remedy):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def is_classifier(config: Any) -> bool:
    return any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())


def version_of(config: Any, *names: str | None) -> object:
    """Changes when a local model or adapter is rewritten, so that a resumed run never mixes two."""
    files = (file for name in names if name for file in Path(name).glob("*.*"))
    stamps = sorted((f.name, f.stat().st_mtime_ns) for f in files if f.suffix in (".safetensors", ".bin"))
    return [*names, getattr(config, "_commit_hash", None), stamps]


def with_adapter(model: Any, adapter: str, **options: Any) -> Any:
    """PEFT only warns when an adapter's weights find no layer, and the base model then answers."""
    remedy = "Name the model that it was trained on"
    with refusing(adapter, "the adapter does not fit", remedy):
        adapted = PeftModel.from_pretrained(model, adapter, **options)
        saved, placed = (
            load_peft_weights(adapter, "cpu"),
            get_peft_model_state_dict(adapted, save_embedding_layers=False),
        )
    if odd := sorted(name for name in saved.keys() ^ placed.keys() if "lora_" in name):
        raise InputError(
            adapter, f"the adapter and the model do not have the same layers, such as {odd[0]}", remedy
        )
    return adapted
