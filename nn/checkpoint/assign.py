"""Loading into a model: match every name, verify every tensor, and only then change anything.

Holding all the new values until the last one is checked would double the memory. Instead, whatever can
fail is read twice.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from nn.checkpoint.adapters import Adapter, Layers, adapt_custom, adapt_norm_names, adapt_transposed
from nn.checkpoint.contents import below
from nn.checkpoint.errors import prefixed, some
from nn.checkpoint.folding import fold_weights
from nn.checkpoint.names import Patterns, Renamer, Renames, choose_key, matching
from nn.checkpoint.problems import Problems
from nn.checkpoint.reader import PathLike, read_checkpoint
from nn.checkpoint.source import Entries, LoadSource, source_of, under, versions_as_references
from nn.checkpoint.target import Target
from nn.checkpoint.transfers import RowKeys, TableTransfer, Transfer, plan, same_values
from nn.checkpoint.unfoldable import check_unfoldable
from nn.core.module import Module
from nn.core.table_param import TableParam

_OPTIONAL = "num_batches_tracked"  # Older files lack it, and so do some norms.


@dataclass
class LoadReport:
    """What a load did. Every tensor of the model and of the file is in one of these.

    key: where in the file the weights were; "" for the top.
    loaded: from each name in the model that was filled to the name in the file that filled it.
    missing_keys, unexpected_keys: what `strict=False` let pass, in the model and in the file.
    kept: names in the model that were left alone on purpose.
    skipped: names in the file that were left out on purpose, such as those outside the key.
    """

    key: str = ""
    loaded: dict[str, str] = field(default_factory=dict)
    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = [f"{len(self.loaded)} loaded" + (f" from key {self.key!r}" if self.key else "")]
        for label in ("missing_keys", "unexpected_keys", "kept", "skipped"):
            if names := getattr(self, label):
                parts.append(f"{label.removesuffix('_keys')}: {some(names, 4)}")
        return f"<LoadReport: {'; '.join(parts)}>"


def load(
    model: Module,
    path: PathLike | Mapping[str, Any],
    *,
    key: str | None = None,
    rename: Renames | None = None,
    include: Patterns | None = None,
    exclude: Patterns = (),
    strict: bool = True,
    transpose: Layers = (),
    adapters: Mapping[type[Module], Adapter] | None = None,
    payloads: bool = True,
    table_keys: Mapping[str, RowKeys] | None = None,
    allow_changed_tables: bool = False,
) -> LoadReport:
    """Loads a checkpoint into `model`, all or nothing, one tensor at a time.

    `path` is anything that `read_checkpoint` takes, or a mapping of names to arrays. If the file does not
    fit, one `CheckpointError` lists every reason, and the model is unchanged. The options, in order:

    key: the dotted name below which the weights lie. By default, the one nested container that fits best.
    rename: regular expressions and their replacements, as a dict or as pairs, applied one after another.
        After that, `module.` and `_orig_mod.` are dropped wherever the model has no such part.
    adapters: from a layer type to `fn(layer, arrays) -> arrays`, both dicts by name within the layer.
        It may be called several times. A norm's `gamma` and `beta`, weight norm, spectral norm, pruning and
        scaled float8 need no adapter.
    transpose: layer types or globs whose `weight` the file stores transposed.
    include, exclude: globs over the model's names, such as "encoder" or "*.bias". They filter both sides.
    strict: False lets missing and unexpected names pass, into the report. A wrong shape is still an error,
        and so is a file of which nothing fits.
    payloads: False leaves out the optimizer's state, if `save` wrote it.
    table_keys: from a stored table's name in the model to a key for each row. By default 0, 1, 2 and so on.
    allow_changed_tables: True accepts a stored table whose rows have changed since `save` or `state_dict`,
        and lets a matrix overwrite rows that have been trained.
    """
    target = Target(model)
    renamer, problems = Renamer(rename, target), Problems(target)
    with ExitStack() as files:
        source = source_of(path if isinstance(path, Mapping) else files.enter_context(read_checkpoint(path)))
        with prefixed(source.label):
            key = choose_key(source, key, renamer, target)
        entries = renamer.apply(under(source.entries, key), problems)
        versions_as_references(entries, target)
        dropped = adapt_custom(entries, target, adapters or {})
        stored_names = set(entries)
        adapt_norm_names(entries, target)
        dropped += fold_weights(entries, target, problems)
        adapt_transposed(entries, target, transpose)

        names = stored_names | entries.keys() | target.slots.keys()
        wanted = set(names) if include is None else matching("include", include, names)
        wanted -= matching("exclude", exclude, names)
        pairs = {name: entries[name] for name in target.slots if name in entries and name in wanted}
        report = _report(target, source, key, entries, pairs, wanted)
        report.skipped += dropped
        explained = check_unfoldable(entries, target, wanted, problems)
        pairs = {name: entry for name, entry in pairs.items() if name not in explained}
        # A file that has no name in common with the model is a mistake, and no partial load.
        if strict or (report.missing_keys and report.unexpected_keys and not pairs):
            problems.unmatched(report.missing_keys, report.unexpected_keys, entries, explained)
        if source.groups and not pairs and not explained:
            problems.hints.append(f"The candidates for key= are {some(source.groups, 20)}.")

        transfers = plan(target, pairs, problems, payloads, table_keys or {}, allow_changed_tables)
        problems.raise_any(source.label)
        transfers = _verified(transfers, target, problems)
        problems.raise_any(source.label)
        _apply(transfers, source.label)
    return report


def _report(
    target: Target, source: LoadSource, key: str, entries: Entries, pairs: Entries, wanted: set[str]
) -> LoadReport:
    """Accounts for every name on both sides. `pairs` has the entries that go into the model."""
    report = LoadReport(key)
    origins = {id(target.slots[name]): entry.origin for name, entry in pairs.items()}
    for name, slot in target.slots.items():
        optional = name.rpartition(".")[2] == _OPTIONAL or (
            isinstance(slot, TableParam) and not source.covers_tables
        )
        if id(slot) in origins:  # It may have been loaded under a name that is tied to this one.
            report.loaded[name] = pairs[name].origin if name in pairs else origins[id(slot)]
        else:
            (report.kept if optional or name not in wanted else report.missing_keys).append(name)
    report.skipped = [name for name, e in source.entries.items() if below(name, key) is None and not e.spare]
    under_another_name = {entry.origin for entry in pairs.values() if entry.spare}
    for name, entry in entries.items():
        if name in pairs or entry.spare or entry.origin in under_another_name:
            continue
        if name in wanted:
            report.unexpected_keys.append(name)
        else:
            report.skipped.append(entry.origin)
    return report


def _verified(transfers: dict[str, Transfer], target: Target, problems: Problems) -> dict[str, Transfer]:
    """Does every read that could fail. Of the transfers into one tied weight, keeps the first."""
    firsts: dict[int, str] = {}
    for name, transfer in transfers.items():
        first = firsts.setdefault(id(target.slots[name]), name)
        with problems.noting("Cannot be loaded", name):
            transfer.verify()
            if not same_values(transfers[first].tensor, transfer.tensor, transfer.dtype):
                problems.add(
                    "Tied weights", name, f"it is tied to {first}, but the file has two different values"
                )
    return {name: transfers[name] for name in firsts.values()}


def _apply(transfers: dict[str, Transfer], label: str) -> None:
    # Tables go first: only they write to a disk, which can be full.
    ordered = sorted(transfers.items(), key=lambda item: not isinstance(item[1], TableTransfer))
    for count, (name, transfer) in enumerate(ordered):
        try:
            with prefixed(label):
                transfer.apply()
        except BaseException as error:  # The disk may fail, the file may be overwritten, or Ctrl-C may come.
            error.add_note(f"Loading {label} stopped at {name}, after {count} tensors had been changed.")
            raise
