"""FBGEMM's tables, which apply row-wise Adagrad during the backward pass, under a dense head."""

import numpy as np

import nn
from benchmarks.steps import check, torch_step

LR, EPS = 0.01, 1e-8


def our_optimizers(tables, head):
    """PyTorch has no row-wise Adagrad, so the head has the plain one on both sides."""
    return nn.optim.RowwiseAdagrad(tables, lr=LR, eps=EPS), nn.optim.Adagrad(head, lr=LR, eps=EPS)


def their_tables(values):
    """One module that sums bags from each of these arrays. It trusts its keys, which is its quickest form."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*rows.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in values],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    for weights, rows in zip(tables.split_embedding_weights(), values, strict=True):
        weights.copy_(torch.from_numpy(rows))
    return tables


def their_step(tables, head, criterion, batches):
    """A batch has the keys of one table after another, the offsets of all bags and of their end, and labels."""
    import torch

    def loss(keys, offsets, labels):
        return criterion(head(tables(keys, offsets)), labels)

    return torch_step(head, loss, batches, [torch.optim.Adagrad(head.parameters(), LR, eps=EPS, fused=True)])


def check_training(ours, theirs, our_tables, tables):
    """Compares the losses of a few steps, and then every row."""
    check(ours, theirs, 1e-4)
    for table, weights in zip(our_tables, tables.split_embedding_weights(), strict=True):
        np.testing.assert_allclose(table.get(np.arange(len(weights))), weights.numpy(), atol=LR / 10)
