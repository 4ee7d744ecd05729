"""RoBERTa (Liu et al., 2019) and XLM-R (Conneau et al., 2020): BERT with other positions and other heads."""

import nn
from nn.pretrained.families.bert import Bert
from nn.pretrained.layers import Embeddings
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights


class Roberta(Bert):
    name, prefix = "Roberta", "roberta"
    has_types = True

    def _embeddings(self, settings: Settings, w: Weights) -> Embeddings:
        padding = settings.get("pad_token_id", 1)
        return Embeddings(
            w.words("word_embeddings"), self.dropout, positions=w.embedding("position_embeddings"),
            types=w.embedding("token_type_embeddings") if self.has_types else None,
            norm=w.layer_norm("LayerNorm", self.eps), first_position=padding + 1, padding=padding,
        )  # fmt: skip

    def classes_head(self, weights: Weights, new: int | None) -> nn.Module:
        w, dropout = weights.under("classifier"), nn.Dropout(self.head_dropout)
        last = w.last_linear("out_proj", self.width, new)
        return nn.Sequential(dropout, w.linear_or_new("dense", self.width), nn.Tanh(), dropout, last)

    def masks_head(self, weights: Weights) -> nn.Module:
        return nn.Sequential(
            weights.linear("lm_head.dense"), nn.GELU(), weights.layer_norm("lm_head.layer_norm", self.eps),
            weights.output("lm_head.decoder", self.first_stack.embeddings.words, self.is_tied, "lm_head.bias"),
        )  # fmt: skip


class XLMRoberta(Roberta):
    name = "XLMRoberta"
