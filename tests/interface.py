"""The public interface as text. `python -m tests.interface` writes the committed list and the API reference."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from types import FunctionType, ModuleType

ROOT = Path(__file__).parents[1]
LIST, REFERENCE = ROOT / "tests" / "public_interface.txt", ROOT / "docs" / "reference.md"
PACKAGES = ("ag", "nn", "storage")
MODULES = (
    "ag",
    "nn",
    "nn.init",
    "nn.optim",
    "nn.optim.schedules",
    "nn.distributed",
    "nn.onnx",
    "nn.pretrained",
    "nn.text",
    "storage",
)
MADE_BY_THE_LIBRARY = ("Checkpoint", "Compiled", "History", "ImportReport", "LoadReport", "Profile", "Table")
PLUMBING = (
    "init",
    "new",
    "del",
    "annotate_func",
    "repr",
    "reduce",
    "reduce_ex",
    "deepcopy",
    "getstate",
    "setstate",
    "set_name",
    "array_function",
)
ALIASES = {
    "ag.Operand": "What an operator takes: a node, a Param, an array, a list or a number.",
    "ag.greater": "Another name for `gt`.",
    "ag.greater_equal": "Another name for `ge`.",
    "ag.less": "Another name for `lt`.",
    "ag.less_equal": "Another name for `le`.",
    "ag.not_equal": "Another name for `ne`.",
    "nn.Parameter": "Another name for `Param`.",
}


def exported(name):
    module = importlib.import_module(name)
    values = {f"{name}.{key}": getattr(module, key) for key in sorted(module.__all__, key=str.lower)}
    return {key: value for key, value in values.items() if not isinstance(value, ModuleType)}


def everything():
    return {key: value for name in MODULES for key, value in exported(name).items()}


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] in PACKAGES


def signature(value, is_member=False):
    """Names, order and defaults. Annotations are left out, since their text differs between versions."""
    if not is_ours(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return ""
    if isinstance(value, type):
        if value.__name__ in MADE_BY_THE_LIBRARY:
            return ""
        value = value.__new__ if value.__init__ is object.__init__ else value.__init__
        if not isinstance(value, FunctionType):
            return ""
    parameters = list(inspect.signature(value).parameters.values())
    if is_member and parameters and parameters[0].name == "x":  # A function of `ag` that is also a method.
        del parameters[0]
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls", "_cls")]
    text = re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", str(inspect.Signature(kept)))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def is_promised(kind, name):
    if name.startswith("__"):
        made_by_python = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
        return name.strip("_") not in PLUMBING and not made_by_python
    is_builtin_rule = kind.__module__ == "nn.optim.rules" and name in ("state", "update")
    return name[0] != "_" and not is_builtin_rule


def members(kind, public):
    """A class's public methods and properties, without those that it has from another public class."""
    inherited = {owner for base in kind.__mro__[1:] if base in public for owner in base.__mro__}
    found = {}
    for owner in reversed(kind.__mro__):
        if is_ours(owner) and owner not in inherited:
            for name, value in vars(owner).items():
                if isinstance(value, FunctionType | classmethod | staticmethod | property) and is_promised(
                    kind, name
                ):
                    found[name] = getattr(kind, name)
    return dict(sorted(found.items()))


def entries(names):
    public = [value for value in everything().values() if isinstance(value, type)]
    for name, value in names.items():
        inner = members(value, public) if isinstance(value, type) and name not in ALIASES else {}
        yield (
            name + signature(value),
            value,
            {key + signature(member, is_member=True): member for key, member in inner.items()},
        )


def listing():
    lines = []
    for title, _, inner in entries(everything()):
        lines += [title, *(f"{title.partition('(')[0]}.{member}" for member in inner)]
    return "\n".join(lines) + "\n"


def reference():
    def own_text(value, name=""):
        if alias := ALIASES.get(name.partition("(")[0]):
            return alias
        return inspect.cleandoc(value.__doc__ or "") if is_ours(value) or isinstance(value, property) else ""

    def indented(text, depth):
        return [" " * depth + line if line else "" for line in text.splitlines()]

    lines = [
        "# API reference",
        "",
        "Every public name with its docstring. This page is made from the source.",
    ]
    for module in MODULES:
        lines += ["", f"## {module}", "", inspect.cleandoc(importlib.import_module(module).__doc__)]
        for title, value, inner in entries(exported(module)):
            lines += [
                "",
                f"### {title.partition('(')[0]}",
                "",
                "```text",
                title,
                *indented(own_text(value, title), 4),
            ]
            lines += [""] * bool(inner)
            for name, member in inner.items():
                lines += [f"    .{name}", *indented(own_text(member), 8)]
            lines.append("```")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    LIST.write_text(listing())
    REFERENCE.write_text(reference())
