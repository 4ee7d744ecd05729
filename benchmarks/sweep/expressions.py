"""Single operators on the shapes that models have: along each axis, and in awkward but common layouts.

A key lists operands, and its expressions run on both sides. In them `T` is `ag` or `torch`, `F` has the functions of
`torch.nn.functional`, and each letter of `SIZES` is that size. An operand's name says what it holds: see `KINDS`.
After `<` comes the bound of an integer.
"""

# For each letter, the small size and the large one.
SIZES = {
    "a": (8, 1024), "b": (16, 512), "n": (100, 1_000_000), "r": (32, 100_000), "e": (24, 20_000), "v": (10, 2000),
    "N": (2, 8), "C": (8, 64), "H": (12, 42), "L": (6, 128), "D": (16, 256),
}  # fmt: skip
KINDS = {"xyzw": "normal", "pq": "between 0 and 1", "d": "float64", "m": "mask", "ij": "integers"}

_FUNCTIONS = "exp expm1 sin cos tan tanh sigmoid erf abs neg sign floor round square relu clone isnan"
_ACTIVATIONS = (
    "gelu silu mish elu selu leaky_relu softplus logsigmoid softsign hardtanh hardswish hardsigmoid"
)
_REDUCTIONS = "sum mean amax argmax prod var logsumexp cumsum softmax log_softmax"
_PADS = [f"F.pad(x, (1, 2, 2, 1), '{mode}')" for mode in ("constant", "reflect", "replicate", "circular")]

EXPRESSIONS = {
    "x=a b": [
        *(f"T.{name}(x)" for name in _FUNCTIONS.split()),
        *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
        *("F.gelu(x, approximate='tanh')", "x.clamp(-1, 1)", "x.clamp(min=0)", "x * 2", "x % 0.7", "x.detach() // 0.7"),
        *("x ** 2", "x > 0", "x.double()", "x.long()", "x.tril()", "x.triu(1)", "F.dropout(x, 0.1)"),
        *(f"x.{name}({axis})" for name in _REDUCTIONS.split() for axis in (0, 1)),
        *("x.max(1)", "x.max(0)", "x.norm(dim=1)", "F.normalize(x)", "x.sort(1)", "x.sort(0)", "x.topk(5)"),
        *("x.T", "x.flip(0)", "x.flip(1)", "x.roll(3, 1)", "x[:, ::2]", "x[:, 1:]", "x[:, 0]", "x.repeat(2, 2)"),
        *("x.repeat_interleave(2, 1)", "x.chunk(4, 1)", "F.layer_norm(x, (b,))", "F.rms_norm(x, (b,))"),
    ],
    "p=a b": ["p.log()", "p.log1p()", "p.sqrt()", "p.rsqrt()", "p.reciprocal()", "p ** 1.7"],
    "d=a b": ["d.exp()", "d.log()", "d.tanh()", "d.sigmoid()", "d.sin()", "d.erf()", "d.softmax(1)", "d.sum(1)"],
    "x=n": ["x.sum()", "x.max()", "x.argmax()", "x.prod()", "x.std()", "x.cumsum(0)", "x.softmax(0)", "x @ x"],
    "x=r": ["x.sort()", "x.topk(10)"],
    "i=r<r": ["i.sort(stable=True)", "i % 7", "i // 7", "i.sum()", "i.float()"],
    "x=r 4": [f"x.{name}({axis})" for name in ("sum", "mean", "amax", "argmax", "softmax") for axis in (0, 1)],
    "x=r 4, y=4": ["x + y"],
    "x=r 4, y=r 1": ["x * y", "T.cat([x, y], 1)"],
    "x=a b, y=a b": [
        *("x + y", "x * y", "x / y", "T.maximum(x, y)", "x < y", "T.cat([x, y], 0)", "T.cat([x, y], 1)"),
        *("T.stack([x, y], -1)", "x @ y.T", "F.cosine_similarity(x, y)", "F.mse_loss(x, y)", "F.l1_loss(x, y)"),
        *("F.huber_loss(x, y)", "T.einsum('ij,ij->i', x, y)"),
    ],
    "x=a b, y=b": ["x + y", "x @ y"],
    "x=a b, y=a 1": ["x * y", "x / y"],
    "x=a b, y=a b, m=a b": ["T.where(m, x, y)", "x.masked_scatter(m, y)"],
    "x=a b, m=a b": ["x.masked_fill(m, 0.0)", "x[m]"],
    "m=a b": ["m.nonzero()", "m.any(1)", "m.sum()", "~m"],
    "x=a b, p=a b": ["F.binary_cross_entropy_with_logits(x, p)", "F.kl_div(x, p, reduction='batchmean')"],
    "p=a b, q=a b": ["F.binary_cross_entropy(p, q)"],
    "x=a b, i=a<b": ["F.cross_entropy(x, i)", "F.cross_entropy(x, i, label_smoothing=0.1)", "F.nll_loss(x, i)"],
    "x=r 4, i=r<4": ["F.cross_entropy(x, i)"],
    "x=a b, i=a b<8": ["x.gather(0, i)", "x.gather(1, i)"],
    "x=a b, i=a b<8, y=a b": ["x.scatter_add(0, i, y)", "x.scatter_add(1, i, y)"],
    "x=a b, i=b<b": ["x[i % a]", "x[:, i]", "x.index_select(1, i)", "F.one_hot(i, b)"],
    "x=v C, i=e<v, y=e C": [
        *("x.index_select(0, i)", "x.index_add(0, i, y)", "x.scatter_add(0, i[:, None].expand(-1, C), y)"),
        *(f"x.scatter_reduce(0, i[:, None].expand(-1, C), y, '{how}')" for how in ("sum", "mean", "amax")),
        "x.gather(0, i[:, None].expand(-1, C))",
    ],
    "x=N C H H": [
        *("F.max_pool2d(x, 2)", "F.max_pool2d(x, 3, 2, 1)", "F.max_pool2d(x, 3)", "F.avg_pool2d(x, 2)"),
        *("F.avg_pool2d(x, 3, 1, 1)", "F.avg_pool2d(x, 3)", "F.adaptive_avg_pool2d(x, 1)"),
        *("F.adaptive_avg_pool2d(x, 5)", "F.interpolate(x, scale_factor=2)", "F.pixel_shuffle(x, 2)"),
        *(f"F.interpolate(x, scale_factor={k}, mode='bilinear')" for k in (2, 0.5)),
        *_PADS,
        *("x.flip(3)", "x.softmax(1)", "x.log_softmax(1)", "x.sum(1)", "x.mean((2, 3))", "x.sum((0, 2, 3))"),
        *("x.amax(1)", "x.argmax(1)", "x.permute(0, 2, 3, 1)", "F.group_norm(x, 4)"),
    ],
    "x=N C H H, y=C 1 1": ["x * y"],
    "x=N C H H, i=N H H<C": ["F.cross_entropy(x, i)"],
    "x=N C H H, w=C 1 3 3": [f"F.conv2d(x, w, None, {stride}, 1, groups=C)" for stride in (1, 2)],
    "x=N C H H, w=C 1 7 7": ["F.conv2d(x, w, padding=3, groups=C)"],
    "x=N D L": ["F.max_pool1d(x, 3)", "F.avg_pool1d(x, 2)", "x.transpose(1, 2)", "x.mean(1)"],
    "x=N 4 L C, y=N 4 L C, z=N 4 L C": [
        *("F.scaled_dot_product_attention(x, y, z)", "F.scaled_dot_product_attention(x, y, z, is_causal=True)"),
        *("x @ y.mT", "x.transpose(1, 2)", "T.cdist(x, y)"),
    ],
}  # fmt: skip

# `L` is `nn` or `torch.nn`. Each layer is called on the operands.
LAYERS = {
    "x=N L D": [
        *("Linear(D, D)", "LayerNorm(D)", "RMSNorm(D)", "PReLU()", "BatchNorm1d(L)", "Conv1d(L, C, 3)"),
        *(f"{cell}(D, C, batch_first=True)" for cell in ("RNN", "GRU", "LSTM")),
        "TransformerEncoderLayer(D, 4, D, 0.0, batch_first=True)",
    ],
    "x=N C H H": ["Conv2d(C, C, 1)", "Conv2d(C, 16, 3, 2, 1)", "ConvTranspose2d(C, 8, 4, 2, 1)", "BatchNorm2d(C)"],
    "x=L D": ["LSTMCell(D, C)", "GRUCell(D, C)"],
    "x=L C, y=L C": ["Bilinear(C, C, N)"],
    "i=a N<v": ["Embedding(v, C)", "EmbeddingBag(v, C)"],
}  # fmt: skip

RULES = [
    "SGD(lr=0.01)", "SGD(lr=0.01, momentum=0.9)", "Adagrad()", "Adadelta()", "RMSprop()", "Adam()", "AdamW()",
    "RAdam()",
]  # fmt: skip
