"""MPNet (Song et al., 2020): RoBERTa without types of tokens, and with T5's relative positions."""

import nn
from nn.pretrained.families.roberta import Roberta
from nn.pretrained.layers import Attention, RelativeBias
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights


class MPNet(Roberta):
    name, prefix = "MPNet", "mpnet"
    has_types = False

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        # transformers ignores other values of these.
        settings.require(relative_attention_num_buckets=32, pad_token_id=1)
        super().__init__(settings, weights, generates)
        table = weights.embedding("encoder.relative_attention_bias")
        self.first_stack.bias = RelativeBias(table, max_distance=128, causal=False)

    def _attention(self, w: Weights) -> tuple[Attention, nn.LayerNorm]:
        projections = [w.linear(f"attn.{part}") for part in "qkv"]
        attention = Attention(projections, w.linear("attn.o"), self.heads, self.attention_dropout)
        return attention, w.layer_norm("LayerNorm", self.eps)
