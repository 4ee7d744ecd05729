"""Small models of each family with random weights, written by transformers, and texts to try them on."""

import string

import numpy as np

LONG = " ".join(f"The card number {k} of Anna was lost in Berlin, and found again." for k in range(12))
TEXTS = [
    "I lost my card.", "", "Где моя карта? 我的卡丢了 🙂", "  Don't  pay\ttwice,\nAnna!  ", "naïve café", LONG, "a",
]  # fmt: skip
ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet")
GENERATORS = ("bart", "t5", "flan-t5", "gpt2")
LENGTH = 40

_WORDS = [
    "card",
    "number",
    "of",
    "Anna",
    "was",
    "lost",
    "in",
    "Berlin",
    "and",
    "found",
    "again",
    "my",
    "twice",
]
_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
# The type of model, the class of its tokenizer, and its settings.
_FAMILIES = {
    "bert": ("bert", "Bert", _BERT | {"max_position_embeddings": LENGTH}),
    "distilbert": ("distilbert", "Bert", {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48}),
    "roberta": ("roberta", "Roberta", _BERT | {"max_position_embeddings": LENGTH + 2, "type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", "XLMRoberta", _BERT | {"type_vocab_size": 1}),
    "mpnet": ("mpnet", "MPNet", _BERT),
    "bart": ("bart", "Roberta", _BART | {"d_model": 32, "scale_embedding": True}),
    "t5": ("t5", "T5", _T5 | {"relative_attention_max_distance": 20, "relative_attention_num_buckets": 8}),
    "flan-t5": ("t5", "T5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2": ("gpt2", "GPT2", {"n_embd": 32, "n_layer": 2, "n_head": 2}),
}


def _vocabulary(kind):
    """Single characters, and a few words."""
    from tokenizers.pre_tokenizers import ByteLevel

    special = {
        "Bert": "[PAD] [UNK] [CLS] [SEP] [MASK]", "MPNet": "<s> <pad> </s> [UNK] <mask>", "T5": "<pad> </s> <unk>",
        "GPT2": "<|endoftext|>",
    }.get(kind, "<s> <pad> </s> <unk> <mask>").split()  # fmt: skip
    characters = sorted(set(string.ascii_letters + string.digits + ".,?!'Гдемоя"))
    if kind in ("T5", "XLMRoberta"):
        pieces = [*special, "▁", *characters, *(f"▁{word}" for word in _WORDS)]
        return {"vocab": [(piece, -1.0) for piece in pieces]} | ({"extra_ids": 0} if kind == "T5" else {})
    if kind in ("Bert", "MPNet"):
        pieces, more = [*characters, *(f"##{x}" for x in characters), *map(str.lower, _WORDS)], {}
    else:
        more = {"merges": list(dict.fromkeys((f"Ġ{x[:k]}", x[k]) for x in _WORDS for k in range(len(x))))}
        pieces = [*sorted(ByteLevel.alphabet()), *map("".join, more["merges"])]
    return {"vocab": {piece: k for k, piece in enumerate(special + pieces)}, **more}


def write(folder, family, task="", **settings):
    """`task` is the end of an Auto class's name, such as "ForMaskedLM"."""
    import torch
    import transformers

    kind, tokenizer_kind, sizes = _FAMILIES[family]
    make_tokenizer = getattr(transformers, f"{tokenizer_kind}Tokenizer")
    tokenizer = make_tokenizer(model_max_length=LENGTH, **_vocabulary(tokenizer_kind))
    tokenizer.save_pretrained(folder)
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    if kind == "gpt2":
        special["pad_token_id"] = special["eos_token_id"]
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **special | sizes | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{task}").from_config(config)
    with torch.no_grad():  # Norms and biases start at 1 and 0, which would hide a mix-up.
        for name, param in model.named_parameters():
            is_gain = param.ndim == 1 and name.endswith("weight")
            param.normal_(float(is_gain), 0.2)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.2)
    model.save_pretrained(folder)
    return folder


def generating(family):
    return "ForCausalLM" if family == "gpt2" else "ForSeq2SeqLM"


class Reference:
    """A model in transformers, which reads one text at a time."""

    def __init__(self, name, task="", **options):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model, self.report = getattr(transformers, f"AutoModel{task}").from_pretrained(
            name, output_loading_info=True, **options
        )

    def inputs(self, *texts):
        return self.tokenizer(*([text] for text in texts), truncation=True, return_tensors="pt")

    def __call__(self, *texts):
        import torch

        with torch.no_grad():
            return self.model(**self.inputs(*texts))

    def logits(self, *columns):
        return np.concatenate([self(*texts).logits for texts in zip(*columns, strict=True)])

    def generate(self, text, **rules):
        """The ids of the new tokens."""
        inputs = self.inputs(text)
        start = 1 if self.model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        return self.model.generate(**inputs, **rules)[0, start:].tolist()


def close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=0, atol=tolerance)
