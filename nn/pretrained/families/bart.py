"""BART (Lewis et al., 2020): an encoder and a decoder with BERT's blocks."""

import ag
import nn
from ag import Node
from nn.pretrained.batches import Tokens, check_tokens
from nn.pretrained.families.family import Family
from nn.pretrained.layers import ACTIVATIONS, Attention, Block, Embeddings, FeedForward, Stack, last_rows
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights

_EPS = 1e-5


class Bart(Family):
    name, prefix, unneeded = "Bart", "model", r"\.version$"

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        settings.require(
            normalize_before=False, add_final_layer_norm=False, normalize_embedding=True, add_bias_logits=False,
            static_position_embeddings=False, extra_pos_embeddings=2, encoder_layerdrop=0, decoder_layerdrop=0,
            is_decoder=False, tie_word_embeddings=True,
        )  # fmt: skip
        settings.allow(
            "encoder_ffn_dim decoder_ffn_dim max_position_embeddings num_hidden_layers classif_dropout"
        )
        self.width, self.start = settings.get("d_model"), settings.get("decoder_start_token_id", 2)
        self.head_dropout = settings.get("classifier_dropout", 0.0)
        words = weights.words("shared", "encoder.embed_tokens", "decoder.embed_tokens")
        self.encoder, self.decoder = (
            self._stack(settings, weights.under(side), side, words) for side in ("encoder", "decoder")
        )

    def _stack(self, settings: Settings, weights: Weights, side: str, words: nn.Module) -> Stack:
        dropout, decodes = settings.get("dropout", 0.1), side == "decoder"
        activation = settings.one_of("activation_function", ACTIVATIONS, "gelu")

        def attention(w: Weights) -> Attention:
            *projections, out = (w.linear(f"{part}_proj") for part in ("q", "k", "v", "out"))
            heads = settings.get(f"{side}_attention_heads", 16)
            return Attention(projections, out, heads, settings.get("attention_dropout", 0.0))

        def block(w: Weights) -> Block:
            branches = ("self_attn", "encoder_attn", "final") if decodes else ("self_attn", "final")
            return Block(
                attention(w.under("self_attn")),
                FeedForward(
                    w.linear("fc1"), activation, w.linear("fc2"), settings.get("activation_dropout", 0.0)
                ),
                [w.layer_norm(f"{branch}_layer_norm", _EPS) for branch in branches],
                dropout,
                cross=attention(w.under("encoder_attn")) if decodes else None,
            )

        embeddings = Embeddings(
            words, dropout, positions=weights.embedding("embed_positions"), first_position=2,
            norm=weights.layer_norm("layernorm_embedding", _EPS),
            scale=self.width**0.5 if settings.get("scale_embedding", False) else 1.0,
        )  # fmt: skip
        layers = range(settings.get(f"{side}_layers", 12))
        return Stack(embeddings, [block(weights.under(f"layers.{k}")) for k in layers], causal=decodes)

    def forward(self, tokens: Tokens) -> Node:
        """The decoder's vectors, when it reads the same text one token late."""
        assert self.encoder and self.decoder
        check_tokens(tokens)
        is_first = ag.sequence_positions(tokens.offsets, tokens.ids.shape[0]) == 0
        late = tokens._replace(ids=ag.where(is_first, self.start, ag.pad(tokens.ids, (1, 0))[:-1]))
        return self.decoder(late, self.decoder.remember(self.encoder(tokens)), tokens.offsets)

    def summarize(self, tokens: Tokens) -> Node:
        return self(tokens)[last_rows(tokens)]

    def classes_head(self, weights: Weights, new: int | None) -> nn.Module:
        w, dropout = weights.under("classification_head"), nn.Dropout(self.head_dropout)
        last = w.last_linear("out_proj", self.width, new)
        return nn.Sequential(dropout, w.linear_or_new("dense", self.width), nn.Tanh(), dropout, last)

    def words_head(self, weights: Weights) -> nn.Module:
        layer = weights.output("lm_head", self.first_stack.embeddings.words, True, "final_logits_bias")
        return layer.freeze(kind="bias")  # It is a buffer in transformers.
