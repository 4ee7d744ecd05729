"""From a file's names to the model's: the key, renames, wrappers' prefixes and filters."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from nn.checkpoint.contents import join, no_such_key
from nn.checkpoint.errors import CheckpointError, some
from nn.checkpoint.problems import Problems
from nn.checkpoint.source import Entries, LoadSource, under
from nn.checkpoint.target import Target, ancestors

Replacement = str | Callable[[re.Match[str]], str]
Renames = Mapping[str, Replacement] | Iterable[tuple[str, Replacement]]
Patterns = str | Iterable[str]

# DataParallel, torch.compile, FSDP and activation checkpointing add these to names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights")
_KEY_DEPTH = 3


class Renamer:
    def __init__(self, rename: Renames | None, target: Target) -> None:
        self._target = target
        self._rules: list[tuple[re.Pattern[str], Replacement]] = []
        for rule in rename.items() if isinstance(rename, Mapping) else rename or ():
            if isinstance(rule, str) or len(rule) != 2:
                raise TypeError(
                    f"rename takes a dict or a list of (pattern, replacement) pairs, got {rule!r}"
                )
            try:
                self._rules.append((re.compile(rule[0]), rule[1]))
                self._rules[-1][0].sub(rule[1], "")  # A wrong replacement raises only when it is used.
            except (re.error, IndexError) as error:
                raise ValueError(f"the rename {rule[0]!r} to {rule[1]!r} is not valid: {error}") from None

    def new_names(self, names: Iterable[str], idle: list[str] | None = None) -> list[str]:
        """Each rule sees the result of the one before. Rules that change nothing are added to `idle`."""
        renamed = list(names)
        for pattern, replacement in self._rules:
            before, renamed = renamed, [pattern.sub(replacement, name) for name in renamed]
            if idle is not None and renamed == before:
                idle.append(pattern.pattern)
        return self._unwrapped(renamed)

    def apply(self, entries: Entries, problems: Problems) -> Entries:
        idle: list[str] = []
        result: Entries = {}
        for name, entry in zip(self.new_names(entries, idle), entries.values(), strict=True):
            if name not in result or result[name].spare:
                result[name] = entry
            elif not entry.spare:
                problems.collision(name, result[name].origin, entry.origin)
        problems.hints += [f"The rename {pattern!r} changed no name." for pattern in idle]
        return result

    def _unwrapped(self, names: list[str]) -> list[str]:
        # A model can have a part of its own called `module`, so try each number of leading wrappers.
        choices = [[self._unwrap(name) for name in names]]
        for _ in range(8):
            if not names or not all(name.partition(".")[0] in _WRAPPERS and "." in name for name in names):
                break
            names = [name.partition(".")[2] for name in names]
            choices.append([self._unwrap(name) for name in names])
        return max(choices, key=lambda choice: len(self._target.slots.keys() & choice))

    def _unwrap(self, name: str) -> str:
        *parts, last = name.split(".")
        if _WRAPPERS.isdisjoint(parts):
            return name
        kept: list[str] = []
        for part in parts:
            if part not in _WRAPPERS or ".".join([*kept, part]) in self._target.paths:
                kept.append(part)
        return ".".join([*kept, last])


def choose_key(source: LoadSource, key: str | None, renamer: Renamer, target: Target) -> str:
    """The given key, or else the one container in the file whose contents fit the model best."""
    if key is not None:
        if key and not under(source.entries, key):
            raise no_such_key(key, list(source.entries), source.groups)
        return key
    groups = set(source.groups)
    members: dict[str, Entries] = defaultdict(dict, {"": source.entries})
    for name, entry in source.entries.items():
        parts, path = name.split(".", _KEY_DEPTH)[:-1], ""
        for part in parts:
            if (path := join(path, part)) in groups:
                members[path][name[len(path) + 1 :]] = entry

    def fit(entries: Entries) -> tuple[int, int]:
        shapes = [
            getattr(target.slots[name], "shape", None) == getattr(entry.value, "shape", None)
            for name, entry in zip(renamer.new_names(entries), entries.values(), strict=True)
            if name in target.slots
        ]
        return len(shapes), sum(shapes)

    if len(members) == 1:
        return ""
    fits = {group: fit(entries) for group, entries in members.items()}
    best = max(fits.values())
    if best[0] == 0:  # Nothing fits, so an error follows. It is more useful if it looks in the usual place.
        return next((group for group in _USUAL_KEYS if group in members), "")
    tied = [group for group in fits if fits[group] == best]
    if "" in tied:  # DeepSpeed's key is `module`, which fits from the top too, as a wrapper's prefix.
        return "module" if "module" in tied else ""
    outermost = [group for group in tied if set(ancestors(group)).isdisjoint(tied)]
    if len(outermost) > 1:
        raise CheckpointError(
            f"several keys fit the model equally well; pass one of {some(outermost, 20)} as key="
        )
    return outermost[0]


def matching(option: str, patterns: Patterns, names: Collection[str]) -> set[str]:
    """The names that a glob matches, or that lie in a layer that it matches."""
    chosen: set[str] = set()
    for glob in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(glob, str):
            raise TypeError(f'{option} takes glob patterns such as "head.*", got {glob!r}')
        found = {name for name in names if fnmatchcase(name, glob) or fnmatchcase(name, glob + ".*")}
        if not found:
            raise ValueError(f"{option}: the pattern {glob!r} matches none of {some(sorted(names))}")
        chosen |= found
    return chosen
