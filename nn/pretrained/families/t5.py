"""T5 (Raffel et al., 2020) and FLAN-T5: an encoder and a decoder with relative positions, and without biases."""

import nn
from ag import Node
from nn.pretrained.families.family import Family
from nn.pretrained.layers import Attention, Block, Embeddings, FeedForward, RelativeBias, Stack
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-gelu": "gelu_new",
    "gated-relu": "relu",
    "gated-silu": "silu",
}


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        self.factor = factor

    def forward(self, x: Node) -> Node:
        return x * self.factor


class T5(Family):
    """Only a generator has the decoder."""

    name, prefix, base_name = "T5", "", "EncoderModel"
    unneeded = r"EncDecAttention\.relative_attention_bias|^decoder\.embed_tokens"

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        settings.require(is_decoder=False)
        settings.allow("d_ff d_kv n_positions relative_attention_num_buckets classifier_dropout")
        self.width, self.is_tied = settings.get("d_model"), settings.get("tie_word_embeddings", True)
        self.scales = settings.get("scale_decoder_outputs", self.is_tied)
        feed = settings.one_of("feed_forward_proj", _ACTIVATIONS, "relu")
        self.activation, self.is_gated = _ACTIVATIONS[feed], feed.startswith("gated")
        settings.require(dense_act_fn=self.activation, is_gated_act=self.is_gated)
        words = weights.words("shared", "encoder.embed_tokens")
        layers = settings.get("num_layers", 6)
        decoder_layers = settings.get("num_decoder_layers", layers)
        self.encoder = self._stack(settings, weights.under("encoder"), layers, words, decodes=False)
        if generates:
            self.decoder = self._stack(
                settings, weights.under("decoder"), decoder_layers, words, decodes=True
            )

    def _stack(
        self, settings: Settings, weights: Weights, layers: int, words: nn.Module, decodes: bool
    ) -> Stack:
        dropout, eps = settings.get("dropout_rate", 0.1), settings.get("layer_norm_epsilon", 1e-6)

        def attention(w: Weights) -> Attention:
            *projections, out = (w.linear(part, bias=False) for part in "qkvo")
            return Attention(projections, out, settings.get("num_heads", 8), dropout, scale=1.0)

        def feed(w: Weights) -> FeedForward:
            up = w.linear("wi_0" if self.is_gated else "wi", bias=False)
            gate = w.linear("wi_1", bias=False) if self.is_gated else None
            return FeedForward(up, self.activation, w.linear("wo", bias=False), dropout, gate)

        def block(w: Weights) -> Block:
            branches = range(3 if decodes else 2)
            return Block(
                attention(w.under("0.SelfAttention")),
                feed(w.under(f"{branches[-1]}.DenseReluDense")),
                [w.rms_norm(f"{k}.layer_norm", eps) for k in branches],
                dropout,
                cross=attention(w.under("1.EncDecAttention")) if decodes else None,
                norm_first=True,
            )

        table = weights.embedding("block.0.layer.0.SelfAttention.relative_attention_bias")
        return Stack(
            Embeddings(words, dropout),
            [block(weights.under(f"block.{k}.layer")) for k in range(layers)],
            last=nn.Sequential(weights.rms_norm("final_layer_norm", eps), nn.Dropout(dropout)),
            bias=RelativeBias(table, settings.get("relative_attention_max_distance", 128), decodes),
            causal=decodes,
        )

    def answers_head(self, weights: Weights, new: int | None) -> nn.Module:
        self._refuse("extracting answers")

    def words_head(self, weights: Weights) -> nn.Module:
        output = weights.output("lm_head", self.first_stack.embeddings.words, self.is_tied)
        return nn.Sequential(_Scale(self.width**-0.5), output) if self.scales else output
