"""What a disk may hold after a power cut, given a program's system calls.

A page that has been written and not synced may hold any of the contents that it has had since it was last synced,
whatever the other pages hold. So may a file's size, and a name in a folder. A sync covers what had been written when it
began. A write through a descriptor with O_DSYNC, as LMDB makes to its meta pages, syncs its own pages and no others.
"""

import os
from collections import defaultdict
from dataclasses import dataclass

PAGE = 4096


class Versions:
    """The values that something may have on disk: first the synced one, and last the one that programs see."""

    def __init__(self, value):
        self.values, self._times = [value], [-1]

    def write(self, value, time):
        self.values.append(value)
        self._times.append(time)

    def sync(self, time):
        """Makes what was written up to that time durable."""
        while len(self._times) > 1 and self._times[1] <= time:
            del self.values[0], self._times[0]


class File:
    def __init__(self):
        self.size, self.pages = Versions(0), defaultdict(lambda: Versions(bytes(PAGE)))

    def resize(self, size, time):
        assert size >= self.size.values[-1], "a file that shrinks is not simulated"
        self.size.write(size, time)

    def write(self, offset, data, time):
        """Returns what the write has changed."""
        changed = []
        if offset + len(data) > self.size.values[-1]:
            self.resize(offset + len(data), time)
            changed.append(self.size)
        while data:
            page, start = self.pages[offset // PAGE], offset % PAGE
            part, data, old = data[: PAGE - start], data[PAGE - start :], page.values[-1]
            page.write(old[:start] + part + old[start + len(part) :], time)
            changed.append(page)
            offset += len(part)
        return changed

    def content(self, choose_page, choose_size):
        """Each function picks one from a list of versions."""
        size = choose_size(self.size.values)
        return b"".join(choose_page(self.pages[n].values) for n in range(-(-size // PAGE)))[:size]


@dataclass
class Descriptor:
    file: File
    synchronous: bool
    offset: int = 0


class Disk:
    """Follows the files under a folder, which starts empty. The kinds of sync in `ignored` have no effect."""

    def __init__(self, folder, ignored=()):
        self._folder, self._ignored = os.fsencode(folder), ignored
        self._names = defaultdict(lambda: Versions(None))  # For each path, a File or None.
        self._descriptors = {}

    def content(self, path, choose_page, choose_size, choose_name):
        """The bytes of a file if the power went now, or None if it would not exist."""
        file = choose_name(self._names[os.fsencode(path)].values)
        return file and file.content(choose_page, choose_size)

    def apply(self, call):
        """Returns what the call syncs. That is left to the caller, since the power may go just before."""
        if call.name.startswith(("rename", "unlink")):
            folders = call.paths or [b""] * len(call.strings)
            source, *target = map(os.path.join, folders, call.strings)
            if self._is_inside(source):
                for path in target:
                    self._names[path].write(self._names[source].values[-1], call.ended)
                self._names[source].write(None, call.ended)
        elif call.paths and self._is_inside(call.paths[-1]):
            if call.name.startswith("open"):
                self._open(call)
            else:
                kind, synced = self._use(call)
                return [] if kind in self._ignored else synced
        return []

    def _is_inside(self, path):
        return (path + b"/").startswith(self._folder + b"/")

    def _open(self, call):
        name, flags = self._names[call.paths[-1]], "|".join(call.arguments).split("|")
        if "O_CREAT" in flags and name.values[-1] is None:
            name.write(File(), call.ended)
        self._descriptors[call.result] = Descriptor(name.values[-1], bool({"O_DSYNC", "O_SYNC"} & {*flags}))

    def _use(self, call):
        """A call on a descriptor. Returns the kind of its sync, and what it syncs."""
        descriptor = self._descriptors[int(call.arguments[0].removesuffix("(deleted)"))]
        file, data = descriptor.file, b"".join(call.strings)[: call.result]
        if "sync" in call.name and file is None:
            return "folder", [
                name for path, name in self._names.items() if os.path.dirname(path) == call.paths[0]
            ]
        if "sync" in call.name:
            return "file", [file.size, *file.pages.values()]
        if call.name == "lseek":
            descriptor.offset = call.result
        elif call.name == "ftruncate":
            file.resize(int(call.arguments[1]), call.ended)
        else:
            positioned = call.name.startswith("p")
            offset = int(call.arguments[-1]) if positioned else descriptor.offset
            descriptor.offset += 0 if positioned else len(data)
            if descriptor.synchronous:
                return "O_DSYNC", file.write(offset, data, call.began)
            file.write(offset, data, call.ended)
        return None, []
