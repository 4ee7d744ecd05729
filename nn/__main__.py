"""`python -m nn inspect FILE` lists what a checkpoint holds."""

import argparse
import os
import sys
from collections.abc import Sequence

from nn.checkpoint import CheckpointError, read_checkpoint
from nn.checkpoint.listing import listing


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m nn")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "list a checkpoint's names, shapes, dtypes and sizes, without reading its tensors"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", help="a safetensors or PyTorch file, a shard index, or a folder with one")
    inspect.add_argument("--key", help="list only what lies below this dotted name")
    options = parser.parse_args(arguments)
    try:
        with read_checkpoint(options.file, options.key) as checkpoint:
            text, encoding = "\n".join(listing(checkpoint)), sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (CheckpointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
