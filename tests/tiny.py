"""Small models of real architectures, with random weights and real tokenizers."""

from functools import cache

import torch
import transformers

ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
GPT2, T5 = "distilbert/distilgpt2", "google/flan-t5-small"
SMOL, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"

_SIZE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_ENCODER = {**_SIZE, "intermediate_size": 64, "max_position_embeddings": 130}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 8}
_MASKED, _CAUSAL = transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM
_SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
_BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 3, "attention_heads": 4, "ffn_dim": 64}.items()
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4}

TUNED = {
    "roberta": (_MASKED, ROBERTA, _ENCODER),
    "xlm-roberta": (_MASKED, ROBERTA, _ENCODER),
    "bert": (_MASKED, BERT, _ENCODER),
    "distilbert": (_MASKED, BERT, {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 64}),
    "gpt2": (_CAUSAL, GPT2, {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 128}),
    "llama": (_CAUSAL, SMOL, _DECODER),
    "mistral": (_CAUSAL, SMOL, {**_DECODER, "sliding_window": None}),
    "qwen2": (_CAUSAL, CHAT, _DECODER),
    "qwen3": (_CAUSAL, CHAT, _DECODER),
    "t5": (_SEQ2SEQ, T5, {**_T5, "decoder_start_token_id": 0}),
    "bart": (_SEQ2SEQ, ROBERTA, {**_BART, "d_model": 32, "max_position_embeddings": 128}),
}
OTHERS = {
    "gpt_neox": (_CAUSAL, GPT2, _ENCODER),
    "opt": (_CAUSAL, GPT2, {**_SIZE, "ffn_dim": 64, "word_embed_proj_dim": 32}),
    "albert": (_MASKED, BERT, {**_ENCODER, "embedding_size": 16}),
}


@cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def build(architecture, **changes):
    """The same weights at every call, large enough that a wrong mask or position shows."""
    loader, words, settings = (TUNED | OTHERS)[architecture]
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(tokenizer(words)), **(settings | changes)
    )
    torch.manual_seed(0)
    model = loader.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, 0.15)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model, tokenizer(words)
