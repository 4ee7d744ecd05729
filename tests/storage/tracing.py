"""Records a program's system calls on files with strace."""

import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

_CALLS = "/^(open(at)?|lseek|writev?|pwrite(64|v)|ftruncate|f(data)?sync|rename(at2?)?|unlink(at)?)$"
_HEX = r"([\\x0-9a-f]*)"


class Call(NamedTuple):
    """A call that succeeded. `began` and `ended` order it among the calls of all threads."""

    name: str
    arguments: list[str]  # As strace prints them, with strings and paths taken out.
    strings: list[bytes]
    paths: list[bytes]  # Those of the descriptors among the arguments, and then of the result.
    result: int
    began: int
    ended: int


def need_strace():
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("strace is absent or not allowed")


def record(command, log, **options):
    """The calls of all the command's threads, in the order in which they returned."""
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-y",
        "-xx",
        "-s",
        str(1 << 26),
        "-e",
        f"trace={_CALLS}",
        "-o",
        log,
    ]
    subprocess.run([*strace, *command], check=True, stdout=subprocess.PIPE, **options)
    with open(log) as lines:
        return list(parse(lines))


def parse(lines):
    unfinished = {}  # A call takes two lines if another thread's call came between its start and its end.
    for number, line in enumerate(lines):
        thread, text = line.rstrip("\n").split(maxsplit=1)
        began = number
        if text.endswith(" <unfinished ...>"):
            unfinished[thread] = number, text.removesuffix(" <unfinished ...>")
            continue
        if text.startswith("<... "):
            began, start = unfinished.pop(thread)
            text = start + text.partition(" resumed>")[2]
        if call := re.match(r"(\w+)\((.*)\) += (\d+)", re.sub(f'"{_HEX}"|<{_HEX}>', "", text)):
            strings, paths = (
                [bytes.fromhex(found.replace("\\x", "")) for found in re.findall(pattern, text)]
                for pattern in (f'"{_HEX}"', f"<{_HEX}>")
            )
            yield Call(call[1], call[2].split(", "), strings, paths, int(call[3]), began, number)
