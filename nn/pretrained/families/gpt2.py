"""GPT-2 (Radford et al., 2019): a decoder alone."""

import nn
from ag import Node
from nn.pretrained.batches import Tokens
from nn.pretrained.families.family import Family
from nn.pretrained.layers import ACTIVATIONS, Attention, Block, Embeddings, FeedForward, Stack, last_rows
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights


class GPT2(Family):
    name, prefix, generator_name = "GPT2", "transformer", "LMHeadModel"
    unneeded = r"\.attn\.(masked_)?bias$"  # Older files hold each block's causal mask.

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        settings.require(
            scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
        )
        settings.allow(
            "n_ctx n_positions n_inner n_special predict_special_tokens reorder_and_upcast_attn is_decoder"
        )
        settings.allow(
            "summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj"
        )
        self.width, self.is_tied = settings.get("n_embd"), settings.get("tie_word_embeddings", True)
        eps, activation = (
            settings.get("layer_norm_epsilon", 1e-5),
            settings.one_of("activation_function", ACTIVATIONS, "gelu_new"),
        )

        def block(w: Weights) -> Block:
            names = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
            joined, out, up, down = (w.linear(name, transposed=True) for name in names)
            return Block(
                Attention([joined], out, settings.get("n_head", 12), settings.get("attn_pdrop", 0.1)),
                FeedForward(up, activation, down),
                [w.layer_norm("ln_1", eps), w.layer_norm("ln_2", eps)],
                settings.get("resid_pdrop", 0.1),
                norm_first=True,
            )

        self.decoder = Stack(
            Embeddings(
                weights.words("wte"), settings.get("embd_pdrop", 0.1), positions=weights.embedding("wpe")
            ),
            [block(weights.under(f"h.{k}")) for k in range(settings.get("n_layer", 12))],
            last=weights.layer_norm("ln_f", eps),
            causal=True,
        )

    def summarize(self, tokens: Tokens) -> Node:
        return self(tokens)[last_rows(tokens)]

    def classes_head(self, weights: Weights, new: int | None) -> nn.Module:
        return weights.last_linear("score", self.width, new, bias=False)

    def words_head(self, weights: Weights) -> nn.Module:
        return weights.output("lm_head", self.first_stack.embeddings.words, self.is_tied)
