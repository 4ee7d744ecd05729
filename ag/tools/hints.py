"""Names that PyTorch has and threadgrad does not. Asking for one gives an AttributeError that says what to write."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ag.core.node import Node
from ag.core.parameter import NO_GRAPH, Parameter
from ag.ops.methods import Methods


def _absent(owner: str, name: str, hint: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}" + (f": {hint}" if hint else ""))


class Hint:
    """Stands in a class. An instance or a subclass can still have an attribute of its own by that name."""

    def __init__(self, name: str, hint: str) -> None:
        self._name, self._hint = name, hint

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise _absent(owner.__name__, self._name, self._hint)


def _by_name(hints: Mapping[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


def explain_in_class(owner: type, hints: Mapping[str, str]) -> None:
    """Each key of `hints` is one or more names."""
    for name, hint in _by_name(hints).items():
        setattr(owner, name, Hint(name, hint))
    owner.__dir__ = _without_hints  # type: ignore[method-assign, assignment]


def _without_hints(instance: object) -> list[str]:
    """Completion at a prompt offers these."""
    names = object.__dir__(instance)
    return [name for name in names if not isinstance(inspect.getattr_static(instance, name, None), Hint)]


def module_getattr(module: str, hints: Mapping[str, str], lazy: tuple[str, ...] = ()) -> Callable[[str], Any]:
    """A `__getattr__` for a module. Set it through `globals()`, or type checkers would accept any name.

    The submodules named in `lazy` are imported at their first use.
    """

    def explain(name: str) -> Any:
        if name in lazy:
            return importlib.import_module(f"{module}.{name}")
        raise _absent(f"module {module!r}", name, _by_name(hints).get(name, ""))

    return explain


_TYPES = "types are NumPy's: np.float32, np.float64, np.int64 and bool"
_EQUAL = "x == y compares elements, and (x == y).all() says whether all are equal"
_NO_EMPTY = "nothing is filled in place, so start from zeros, or make a Param's value with nn.init"

NODE = {
    "backward": "call g.backward(node), where g is node.graph. A compiled function runs backward by itself",
    "numpy data cpu": "node.value is its NumPy array",
    "cuda": "everything runs on the CPU",
    "requires_grad requires_grad_": (
        "g.variable(x) has a .grad, and g.constant(x) has none. ag.grad(y, x) takes any float node"
    ),
    "type half bfloat16": f"use x.to(dtype), where {_TYPES}",
    "new_empty": _NO_EMPTY,
    "add_ sub_ mul_ div_ pow_ clamp_ exp_ log_ relu_ squeeze_ unsqueeze_ masked_fill_ masked_scatter_ "
    "index_add_ scatter_ scatter_add_ scatter_reduce_": (
        "nothing changes in place. Call the method without its underscore, and keep the result"
    ),
    "copy_ fill_ zero_ uniform_ normal_ bernoulli_": (
        "nothing changes in place. Make a new node, as with ag.where, ag.full_like or ag.randn_like"
    ),
    "clip": "use x.clamp(min, max)",
    "equal": _EQUAL,
    "tile": "use x.repeat",
    "narrow select unfold diff": "use slices or an index array, as in x[:, 1:]",
    "dot outer": "use @ or ag.einsum",
}

AG = {
    "no_grad inference_mode": "use ag.Graph(training=False, grad=False), or the same arguments to ag.compile",
    "Tensor FloatTensor LongTensor IntTensor BoolTensor is_tensor": (
        "a value in a graph is an ag.Node, whatever its type. ag.tensor(data, device=g) makes one"
    ),
    "from_numpy as_tensor": "an operator takes an array beside a node, and g.constant(array) makes it one",
    "dtype float double float16 bfloat16 float32 float64 int long int8 int32 int64 bool get_default_dtype": _TYPES,
    "finfo iinfo inf eye linspace meshgrid": "use NumPy's. An operator takes an array or a number beside a node",
    "empty empty_like": _NO_EMPTY,
    "Size": "a shape is a tuple",
    "device cuda": "everything runs on the CPU. The argument device= takes a graph, such as x.device",
    "manual_seed Generator": "pass seed= to ag.Graph or ag.compile. nn.manual_seed seeds the first weights",
    "randperm": "use ag.rand(n, device=x.device).argsort()",
    "distributions": "sample with ag.randn_like, ag.bernoulli or ag.multinomial, and write out the log-probability",
    "nn": "nn is a package of its own: import nn",
    "autograd": "use ag.grad(output, inputs), whose result can be differentiated again, and ag.gradcheck",
    "func": "ag.grad(output, inputs) gives gradients as nodes, and takes Params among its inputs",
    "jit": "use ag.compile, or ag.function for a part of a graph",
    "vmap": "record each example in one ag.Graph(batch=True), which runs them together",
    "cross_entropy mse_loss nll_loss binary_cross_entropy_with_logits": "the losses are in nn",
    "concat concatenate": "use ag.cat",
    "tensor_split": "use ag.split or ag.chunk",
    "equal": _EQUAL,
    "clip": "use ag.clamp",
    "dot outer tensordot": "use @ or ag.einsum",
    "sparse spmm": "ag.mm and ag.matmul take a SciPy sparse matrix",
    "embedding": "use nn.Embedding, or ag.index_select on a node",
    "prelu": "ag.leaky_relu takes a Param as its slope",
    "instance_norm": "use ag.group_norm with one group for each channel",
}

explain_in_class(Node, NODE)
explain_in_class(Parameter, {" ".join(name for name in vars(Methods) if name[0] != "_"): NO_GRAPH})
