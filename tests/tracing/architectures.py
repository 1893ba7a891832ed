"""Tiny `transformers` models, built from their configs with no download, and a batch for each."""

import torch
import transformers

VOCABULARY, PAD = 96, 1
# Each config takes the ones that it has.
TINY = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size", "attention_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 48),
    "shared_expert_intermediate_size": 48,
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    "num_key_value_heads": 2,
    **dict.fromkeys(("head_dim", "d_kv", "d_head"), 16),
    "rotary_dim": 8,
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    "num_experts_per_tok": 2,
    "image_size": 32,
    "patch_size": 8,
}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2}
SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "codegen": {"n_head": 4},
    "longformer": {"attention_window": 4},
    "led": {"attention_window": 4},
    "big_bird": {"attention_type": "original_full"},
    "swin": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2},
    "swinv2": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2},
    "resnet": STAGES,
    "convnext": STAGES | {"patch_size": 4},
    "whisper": {"num_mel_bins": 4, "max_source_positions": 8, "begin_suppress_tokens": [5]},
    "wav2vec2": {"conv_dim": [8, 8], "conv_stride": [2, 2], "conv_kernel": [4, 2]},
}
FAMILIES = {
    "CausalLM": "gpt2 gpt_neo gpt_neox gptj codegen opt bloom falcon mpt llama mistral mixtral "
    "qwen2 qwen3 qwen2_moe gemma gemma2 phi phi3 olmo olmoe stablelm starcoder2 cohere granite "
    "xglm mamba",
    "MaskedLM": "bert roberta albert distilbert electra deberta deberta-v2 mpnet longformer "
    "big_bird convbert modernbert roformer fnet",
    "Seq2SeqLM": "t5 mt5 umt5 longt5 switch_transformers bart mbart pegasus marian m2m_100 led",
    "ImageClassification": "vit beit dinov2 swin swinv2 resnet convnext",
    "SpeechSeq2Seq": "whisper",
    "CTC": "wav2vec2",
}
ARCHITECTURES = {name: family for family, names in FAMILIES.items() for name in names.split()}


def build(name, attention=None):
    default = transformers.AutoConfig.for_model(name)
    aliases, has = default.attribute_map, default.to_dict()
    sizes = {
        aliases.get(key, key): size for key, size in TINY.items() if aliases.get(key, key) in has
    }
    sizes["decoder_start_token_id"] = 0
    config = transformers.AutoConfig.for_model(name, **sizes | SPECIAL.get(name, {}))
    auto = getattr(transformers, f"AutoModelFor{ARCHITECTURES[name]}")
    # wav2vec2 makes a weight with `torch.Tensor(n)`, which ignores the default device.
    return auto.from_config(config, attn_implementation=attention).to(torch.get_default_device())


def batch(name):
    """The second sample is padded: on the left for a model that continues it."""
    family, tokens = ARCHITECTURES[name], torch.randint(3, VOCABULARY, (2, 8))
    mask = torch.ones_like(tokens)
    mask[1, slice(3) if family == "CausalLM" else slice(5, None)] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    if family == "ImageClassification":
        return {"pixel_values": torch.rand(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
    if family == "SpeechSeq2Seq":
        return {"input_features": torch.randn(2, 4, 16), "labels": labels}
    if family == "CTC":
        samples = mask.repeat_interleave(20, 1)
        return {"input_values": torch.randn(2, 160), "attention_mask": samples, "labels": labels}
    return {
        "input_ids": tokens.masked_fill(mask == 0, PAD),
        "attention_mask": mask,
        "labels": labels,
    }
