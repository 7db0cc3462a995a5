"""Real architectures and a real tokenizer, small enough to run in milliseconds."""

from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DebertaV2Config,
    DebertaV2Model,
    PreTrainedTokenizerFast,
)

from druthers.models import pairrm

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough that a wrong mask or position shows
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
ENCODER = {"vocab_size": 270, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 16, "initializer_range": 0.5}
ARCHITECTURES = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "llama with biases": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral with a window": ("mistral", GROUPED | {"sliding_window": 5}),
    "qwen2 with one window": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GROUPED),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma": ("gemma", GROUPED),
    "gemma2 with caps": (
        "gemma2",
        GROUPED | {"sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.3},
    ),
    "gemma3": (
        "gemma3_text",
        GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi with a head bias": ("phi", {"intermediate_size": 48}),
    "phi3 with a window": ("phi3", {"intermediate_size": 48, "num_key_value_heads": 2, "sliding_window": 5}),
    "granite with a head scale, unshared": ("granite", GROUPED | {"logits_scaling": 3.0}),
    "lfm2 with a convolution, unshared": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),
}


def tiny_model(architecture, **changes):
    family, sizes = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | sizes | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases start at 0 and norms at 1, which would hide their omission
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.requires_grad_(False).eval()


def tiny_tokenizer(template=TEMPLATE, adds_bos=False):
    """Bytes, and one merge (a space with a `4`) that can cross from a prompt into its response."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ4"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("Ġ", "4")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def read_trl_template(name):
    """A published model's chat template, from the installed trl package."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def encoder_tokenizer():
    tokenizer = tiny_tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


def save_tiny_pairrm(folder):
    """A checkpoint with the published names."""
    tokenizer = encoder_tokenizer()
    tokenizer.add_tokens(list(pairrm.MARKERS.values()))
    ids = {
        f"{part}_prefix_id": tokenizer.convert_tokens_to_ids(mark) for part, mark in pairrm.MARKERS.items()
    }
    config = DebertaV2Config(
        **ENCODER,
        **ids,
        n_tasks=2,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    torch.manual_seed(0)
    encoder, shapes = (
        DebertaV2Model(config).eval(),
        {"1.weight": (16, 32), "1.bias": (16,), "4.weight": (2, 16), "4.bias": (2,)},
    )
    head = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    weights = {f"pretrained_model.{name}": weight for name, weight in encoder.state_dict().items()}
    save_file(
        weights | {f"head_layer.{name}": weight for name, weight in head.items()},
        folder / "model.safetensors",
    )
    return tokenizer, encoder, head
