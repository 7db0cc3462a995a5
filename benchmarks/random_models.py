"""Models of known shapes with random weights, stored in bf16. They cost what the real ones do."""

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
MODELS = {
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 49_152),
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128_256),
    "Llama-3.1-8B": (4096, 14336, 32, 32, 8, 128_256),
}


def save_random_model(name, folder):
    """Returns its tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer, sizes = AutoTokenizer.from_pretrained(TOKENIZER), dict(zip(SIZES, MODELS[name], strict=True))
    config = AutoConfig.for_model("llama", **sizes, tie_word_embeddings=name != "Llama-3.1-8B")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer
