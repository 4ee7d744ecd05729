"""DistilBERT (Sanh et al., 2019): BERT without types of tokens, under other names."""

import nn
from nn.pretrained.families.family import Family
from nn.pretrained.layers import ACTIVATIONS, Activation, Attention, Block, Embeddings, FeedForward, Stack
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights

_EPS = 1e-12


class DistilBert(Family):
    name, prefix, unneeded = "DistilBert", "distilbert", r"position_ids$"

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        # Sinusoidal positions are in the file like learned ones.
        settings.allow("hidden_dim max_position_embeddings sinusoidal_pos_embds tie_weights_")
        self.width, self.heads = settings.get("dim"), settings.get("n_heads", 12)
        self.activation, self.is_tied = (
            settings.one_of("activation", ACTIVATIONS, "gelu"),
            settings.get("tie_word_embeddings", True),
        )
        self.dropout, self.attention_dropout = (
            settings.get("dropout", 0.1),
            settings.get("attention_dropout", 0.1),
        )
        self.classes_dropout, self.answers_dropout = (
            settings.get("seq_classif_dropout", 0.2),
            settings.get("qa_dropout", 0.1),
        )
        w = weights.under("embeddings")
        embeddings = Embeddings(
            w.words("word_embeddings"), self.dropout, positions=w.embedding("position_embeddings"),
            norm=w.layer_norm("LayerNorm", _EPS),
        )  # fmt: skip
        layers = range(settings.get("n_layers", 6))
        self.encoder = Stack(
            embeddings, [self._block(weights.under(f"transformer.layer.{k}")) for k in layers]
        )

    def _block(self, w: Weights) -> Block:
        *projections, out = (w.linear(f"attention.{part}_lin") for part in ("q", "k", "v", "out"))
        return Block(
            Attention(projections, out, self.heads, self.attention_dropout),
            FeedForward(w.linear("ffn.lin1"), self.activation, w.linear("ffn.lin2")),
            [w.layer_norm("sa_layer_norm", _EPS), w.layer_norm("output_layer_norm", _EPS)],
            self.dropout,
        )

    def classes_head(self, weights: Weights, new: int | None) -> nn.Module:
        return nn.Sequential(
            weights.linear_or_new("pre_classifier", self.width), nn.ReLU(), nn.Dropout(self.classes_dropout),
            weights.last_linear("classifier", self.width, new),
        )  # fmt: skip

    def tags_head(self, weights: Weights, new: int | None) -> nn.Module:
        return nn.Sequential(nn.Dropout(self.dropout), weights.last_linear("classifier", self.width, new))

    def answers_head(self, weights: Weights, new: int | None) -> nn.Module:
        return nn.Sequential(nn.Dropout(self.answers_dropout), super().answers_head(weights, new))

    def masks_head(self, weights: Weights) -> nn.Module:
        norm = weights.layer_norm("vocab_layer_norm", _EPS)
        return nn.Sequential(
            weights.linear("vocab_transform"), Activation(self.activation), norm,
            weights.output("vocab_projector", self.first_stack.embeddings.words, self.is_tied, "vocab_projector.bias"),
        )  # fmt: skip
