"""BERT (Devlin et al., 2019)."""

import nn
from nn.pretrained.families.family import Family
from nn.pretrained.layers import ACTIVATIONS, Activation, Attention, Block, Embeddings, FeedForward, Stack
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights


class Bert(Family):
    name, prefix = "Bert", "bert"
    unneeded = r"(position|token_type)_ids$|^cls\.seq_relationship|decoder\.bias$"

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        settings.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        # The tensors have these sizes.
        settings.allow("intermediate_size max_position_embeddings type_vocab_size")
        self.width, self.heads = settings.get("hidden_size"), settings.get("num_attention_heads", 12)
        self.eps, self.activation = (
            settings.get("layer_norm_eps", 1e-12),
            settings.one_of("hidden_act", ACTIVATIONS, "gelu"),
        )
        self.dropout = settings.get("hidden_dropout_prob", 0.1)
        self.attention_dropout = settings.get("attention_probs_dropout_prob", 0.1)
        self.head_dropout = settings.get("classifier_dropout", self.dropout)
        self.is_tied = settings.get("tie_word_embeddings", True)
        layers = range(settings.get("num_hidden_layers", 12))
        self.encoder = Stack(
            self._embeddings(settings, weights.under("embeddings")),
            [self._block(weights.under(f"encoder.layer.{k}")) for k in layers],
        )

    def _embeddings(self, settings: Settings, w: Weights) -> Embeddings:
        return Embeddings(
            w.words("word_embeddings"), self.dropout, positions=w.embedding("position_embeddings"),
            types=w.embedding("token_type_embeddings"), norm=w.layer_norm("LayerNorm", self.eps),
        )  # fmt: skip

    def _attention(self, w: Weights) -> tuple[Attention, nn.LayerNorm]:
        projections = [w.linear(f"self.{part}") for part in ("query", "key", "value")]
        attention = Attention(projections, w.linear("output.dense"), self.heads, self.attention_dropout)
        return attention, w.layer_norm("output.LayerNorm", self.eps)

    def _block(self, w: Weights) -> Block:
        attention, norm = self._attention(w.under("attention"))
        feed = FeedForward(w.linear("intermediate.dense"), self.activation, w.linear("output.dense"))
        return Block(attention, feed, [norm, w.layer_norm("output.LayerNorm", self.eps)], self.dropout)

    def classes_head(self, weights: Weights, new: int | None) -> nn.Module:
        return nn.Sequential(
            weights.linear_or_new("bert.pooler.dense", self.width), nn.Tanh(), nn.Dropout(self.head_dropout),
            weights.last_linear("classifier", self.width, new),
        )  # fmt: skip

    def tags_head(self, weights: Weights, new: int | None) -> nn.Module:
        return nn.Sequential(
            nn.Dropout(self.head_dropout), weights.last_linear("classifier", self.width, new)
        )

    def masks_head(self, weights: Weights) -> nn.Module:
        w, words = weights.under("cls.predictions.transform"), self.first_stack.embeddings.words
        return nn.Sequential(
            w.linear("dense"), Activation(self.activation), w.layer_norm("LayerNorm", self.eps),
            weights.output("cls.predictions.decoder", words, self.is_tied, "cls.predictions.bias"),
        )  # fmt: skip
