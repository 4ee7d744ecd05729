"""Names the layers whose weights the file stores in a form that `folding` cannot turn into plain ones.

Renaming such tensors, or passing over them with `strict=False`, would load wrong weights.
"""

import re
from collections import defaultdict

from nn.checkpoint.contents import below
from nn.checkpoint.errors import some
from nn.checkpoint.problems import Problems
from nn.checkpoint.source import Entries
from nn.checkpoint.target import Target, ancestors
from nn.core.table_param import TableParam
from storage.backend import Tensor

_QUANTISED = "Quantised weights"
_DEQUANTISE = (
    "dequantise the model with the library that wrote it, or use the checkpoint that it was made from"
)
# Each form has a pattern for the names within a layer that show it, and advice for the user.
_FORMS = {
    "Weights from nn.quantize": (
        re.compile(r"\w*weight\w*\.extent$"),
        "call nn.quantize on the model before loading",
    ),
    _QUANTISED: (
        re.compile(
            r"q(weight|zeros)|g_idx|scales|SCB|W_q|codebooks|q_weight|_packed_params|_all_weight_values"
            r"|zero_point|pre_quant_scale|scale_weight"
            r"|\w*weight\w*?[._]_?(scale|zero_point|packed|absmax|quant|data|blocks|format)"
        ),
        _DEQUANTISE,
    ),
    "Parametrised weights": (
        re.compile(r"parametrizations\."),
        "in PyTorch, call torch.nn.utils.parametrize.remove_parametrizations, and save again",
    ),
    "Pruned or normalised weights, with a part missing": (
        re.compile(r"\w*(weight|bias)\w*_(orig|mask|u|v|g)$"),
        "in PyTorch, call prune.remove, remove_spectral_norm or remove_weight_norm, and save again",
    ),
    "Weights with a LoRA adapter": (
        re.compile(r"lora_|base_layer\."),
        "merge the adapter, as with PEFT's merge_and_unload, and save again",
    ),
}


def check_unfoldable(entries: Entries, target: Target, wanted: set[str], problems: Problems) -> set[str]:
    """Adds a problem for each such weight. Returns the names, on both sides, that those problems explain."""
    spare, slots = defaultdict(list), defaultdict(list)
    for name in entries:
        if name not in target.slots:
            spare[next((path for path in ancestors(name) if path in target.paths), "")].append(name)
    for name in target.slots:
        if name in wanted:
            slots[name.rpartition(".")[0]].append(name)

    explained: set[str] = set()
    for path, names in slots.items():
        stored = {name: getattr(entries.get(name), "value", None) for name in names}
        weights = [name for name in names if "weight" in name.rpartition(".")[2]]
        narrow = [name for name in weights if _is_narrow(stored[name], target, name)]
        heading, signs = _form_of(path, spare[path], is_narrow=bool(narrow))
        if heading is None:
            if any(isinstance(t := stored[name], Tensor) and t.dtype.kind != "f" for name in narrow):
                problems.hints.append(f"Integer weights are probably quantised: {_DEQUANTISE}.")
            continue
        text = f"the file has {some((entries[sign].origin for sign in signs), 4)}; {_FORMS[heading][1]}"
        mentioned = {part.removesuffix("_orig") for sign in signs for part in sign.split(".")}
        weights += [name for name in names if name not in weights and name.rpartition(".")[2] in mentioned]
        if unusable := [name for name in weights if stored[name] is None or name in narrow]:
            for name in unusable:
                problems.add(heading, name, text)
            explained.update(unusable, spare[path])
        # A weight of ordinary floats may be the finished one. A user who excludes the other tensors says that it is.
        elif weights and wanted.intersection(signs):
            text += "; if the weight is right as it is, exclude= those"
            problems.add(heading, weights[0], text)
            explained.update(spare[path])
    return explained


def _is_narrow(stored: object, target: Target, name: str) -> bool:
    """Whether the file has float8 or integers where the model has floats."""
    slot = target.slots[name]
    dtype = slot.table.dtype if isinstance(slot, TableParam) else slot.dtype
    if not isinstance(stored, Tensor) or dtype.kind != "f":
        return False
    return stored.dtype.kind in "iu" or stored.stored_as.startswith("float8")


def _form_of(path: str, spare: list[str], *, is_narrow: bool) -> tuple[str | None, list[str]]:
    for heading, (pattern, _) in _FORMS.items():
        if signs := [name for name in spare if pattern.match(below(name, path) or "")]:
            return heading, signs
    scales = [name for name in spare if is_narrow and "scale" in name.rpartition(".")[2]]
    return (_QUANTISED if scales else None), scales
