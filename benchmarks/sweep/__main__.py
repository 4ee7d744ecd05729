"""Times the sweep's cases whose names match, and prints each ratio, our time and PyTorch's."""

import argparse
import re

import torch

import ag
from benchmarks.sweep.cases import all_cases
from benchmarks.sweep.report import line, summary
from benchmarks.sweep.timing import modes, timed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, such as 'pad.*large'")
    parser.add_argument("--mode", default="", help="a regular expression, such as 'compiled$' or 'backward'")
    parser.add_argument("--list", action="store_true", help="only print the names")
    options = parser.parse_args()
    ag.set_num_threads(1)
    torch.set_num_threads(1)
    timings = []
    for name, build in all_cases():
        if not re.search(options.pattern, name):
            continue
        if options.list:
            print(name)
            continue
        for mode, ours, theirs in modes(build()):
            if re.search(options.mode, mode):
                timings.append(timed(name, mode, ours, theirs))
                print(line(timings[-1]), flush=True)
    for result in summary(timings):
        print(f"{result.name:<20}{result.text}")


if __name__ == "__main__":
    main()
