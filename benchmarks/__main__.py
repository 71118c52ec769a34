"""Measure modfs beside its peers. The exit status is 1 if a target is missed."""

import argparse
import importlib
import sys

from benchmarks.harness import Bench, scratch_directory
from benchmarks.machine import describe_machine
from tests.servers.environment import sealed_environment

# Each names a module here that has `run(bench)`. It is imported only when its turn comes.
GROUPS = [
    "files",
    "startup",
    "copying",
    "checkpoint",
    "cold",
    "training",
    "incremental",
    "tiers",
    "ranks",
    "trainers",
    "gpu",
    "memory",
    "gcs",
    "gcs_memory",
    "s3",
    "s3_checkpoint",
    "azure",
    "azure_checkpoint",
    "cloud_memory",
    "c_plugin",
    "torch_files",
    "runtime",
    "remote_checkpoint",
    "devices",
    "tfrecords",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, metavar="N", help="time each contender N times")
    arguments = parser.parse_args()
    if unknown := [group for group in arguments.groups if group not in GROUPS]:
        parser.error(f"no group is named {unknown[0]!r}; the groups are {', '.join(GROUPS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")

    print(describe_machine(), flush=True)
    verdicts = []
    for group in arguments.groups or GROUPS:
        with sealed_environment(), scratch_directory() as scratch:
            bench = Bench(scratch, arguments.rounds)
            importlib.import_module(f"benchmarks.{group}").run(bench)
        verdicts += bench.verdicts

    missed = [verdict.claim for verdict in verdicts if not verdict.met]
    print(f"\n{len(verdicts) - len(missed)} of {len(verdicts)} targets met")
    for claim in missed:
        print(f"  MISSED  {claim}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
