"""`python -m nn.distributed` joins shards into one store, or makes shards for another number of ranks."""

import argparse
import sys
from collections.abc import Sequence

import storage
from nn.distributed import merge, split


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m nn.distributed")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, source in (
        ("merge", "write shards as one store", "a folder with shard-0, shard-1 and so on"),
        ("split", "write a store or shards as new shards", "a store, or a folder of shards"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("source", help=source)
        command.add_argument("target", help="a new or empty folder")
        if name == "split":
            command.add_argument("--ranks", type=int, required=True, help="how many shards to make")
    options = parser.parse_args(arguments)
    try:
        if options.command == "merge":
            merge(options.source, options.target)
        else:
            split(options.source, options.target, options.ranks)
    except (storage.StoreError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
