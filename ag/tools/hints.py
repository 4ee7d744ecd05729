"""Names that PyTorch has and threadgrad does not. Asking for one gives an AttributeError that says what to write."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ag.core.node import Node
from ag.core.parameter import NO_GRAPH, Parameter
from ag.ops.methods import Methods


def _absent(owner: str, name: str, hint: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}" + (f": {hint}" if hint else ""))


class _Hint:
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
        setattr(owner, name, _Hint(name, hint))


def module_getattr(module: str, hints: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module. Set it through `globals()`, or type checkers would accept any name."""

    def explain(name: str) -> NoReturn:
        raise _absent(f"module {module!r}", name, _by_name(hints).get(name, ""))

    return explain


NODE = {
    "backward": "call g.backward(node), where g is node.graph. A compiled function runs backward by itself",
    "numpy data cpu tolist": "node.value is its NumPy array",
    "cuda": "everything runs on the CPU",
    "requires_grad requires_grad_": "g.variable(x) has a gradient, and g.constant(x) has none",
}

AG = {
    "no_grad inference_mode": "use ag.Graph(training=False, grad=False), or the same arguments to ag.compile",
    "from_numpy as_tensor": "an operator takes an array beside a node, and g.constant(array) makes it one",
    "randperm": "use ag.rand(n, device=x.device).argsort()",
    "cross_entropy mse_loss nll_loss binary_cross_entropy_with_logits": "the losses are in nn",
    "bmm mm dot einsum": "use @, which takes batches and vectors, with permute and sum",
}

explain_in_class(Node, NODE)
explain_in_class(Parameter, {" ".join(name for name in vars(Methods) if name[0] != "_"): NO_GRAPH})
