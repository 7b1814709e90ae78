"""Every benchmark that the manual quotes, each in a process of its own. Run it on a quiet machine."""

import argparse
import subprocess
import sys
from functools import partial

from experiments.benchmarks.timing import duration, heading, row, timed

# The module and the options behind each part's figures.
PARTS = {
    "held-out": "race --held-out",
    "race": "race --picture docs/images/race.png",
    "peers": "peers",
    "cases": "cases",
    "networks": "networks",
    "scaling": "scaling",
    "launches": "launches",
    "studies": "studies",
    "fitting": "fitting",
    "gaps": "gaps",
    "estimation": "estimation",
}


def run(name: str) -> tuple[int, float]:
    """The part's exit status and seconds."""
    print(f"\n## {name}: python -m experiments.benchmarks.{PARTS[name]}", flush=True)
    command = [sys.executable, "-u", "-m", *f"experiments.benchmarks.{PARTS[name]}".split()]
    status, spent = timed(partial(subprocess.call, command))
    print(f"\n{name} {'failed after' if status else 'took'} {duration(spent)}.", flush=True)
    return status, spent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"run only these, of {', '.join(PARTS)}")
    names = parser.parse_args().parts
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose among {', '.join(PARTS)}")
    ends = {name: run(name) for name in names}
    heading("Part", "Time", "Result")
    for name, (status, spent) in ends.items():
        row(name, duration(spent), f"failed with status {status}" if status else "finished")
    return int(any(status for status, _ in ends.values()))


if __name__ == "__main__":
    sys.exit(main())
