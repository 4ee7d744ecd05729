"""`python -m nn inspect FILE` lists a checkpoint or an ONNX file. `python -m nn precompile` fills the kernel cache."""

import argparse
import os
import sys
from collections.abc import Sequence

from nn.checkpoint import read_checkpoint
from nn.checkpoint.listing import listing
from nn.precompile import PARTS, precompile
from storage.backend import FileError


def _listing(path: str, key: str | None) -> list[str]:
    if not path.lower().endswith(".onnx"):
        with read_checkpoint(path, key) as checkpoint:
            return list(listing(checkpoint))
    from nn.onnx.listing import listing as onnx_listing  # It needs an extra.

    return list(onnx_listing(path, key))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m nn")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "list a checkpoint's names, shapes, dtypes and sizes, without reading its tensors"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument(
        "file", help="a safetensors, PyTorch or .onnx file, a shard index, or a folder with one"
    )
    inspect.add_argument("--key", help="list only what lies below this dotted name")
    summary = "compile the common kernels now and keep them in Numba's cache, as for a container image"
    ahead = commands.add_parser("precompile", help=summary, description=summary)
    ahead.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    ahead.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    options = parser.parse_args(arguments)
    if options.command == "precompile":
        if unknown := [part for part in options.parts if part not in PARTS]:
            ahead.error(f"no part named {unknown[0]!r}; choose from {', '.join(PARTS)}")
        precompile(options.parts or PARTS, options.dtype)
        return 0
    try:
        text, encoding = "\n".join(_listing(options.file, options.key)), sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (FileError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
