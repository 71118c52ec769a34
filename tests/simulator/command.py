"""`python -m tests.simulator`: search many seeds, or replay one."""

import multiprocessing
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import click

import modfs
from tests.simulator.environment import laboratory
from tests.simulator.invariants import Invariant
from tests.simulator.report import report
from tests.simulator.shrinking import shrink
from tests.simulator.simulation import explore

BATCH = 50
SHRUNK = 3
"""How many failures of each invariant are shrunk, to print the shortest."""


@click.command()
@click.option("--seed", type=click.IntRange(0), help="Replay this seed, and shrink it if it fails.")
@click.option("--every-call", is_flag=True, help="Also print the calls that only look.")
@click.option("--schedules", type=click.IntRange(1), help="How many seeds to try.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), help="How long to go on.")
@click.option("--first", type=click.IntRange(0), default=0, help="The seed to start from.")
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Processes to use.")
def main(seed, every_call, schedules, minutes, first, jobs):
    """Search for a schedule that breaks an invariant of runs. The status is 1 if one does."""
    if [seed, schedules, minutes].count(None) != 2:
        raise click.UsageError("Give one of --seed, --schedules and --minutes.")
    if seed is not None:
        result = shortest([seed])
        click.echo(report(result, every_call))
        sys.exit(1 if result.violation else 0)

    click.echo(f"Simulating {os.path.dirname(modfs.__file__)}")
    began = time.monotonic()
    seeds = range(first, first + schedules if schedules else sys.maxsize)
    tried, failures = soak(seeds, began + 60 * minutes if minutes else float("inf"), jobs)
    seconds = time.monotonic() - began
    broken = [invariant for invariant in Invariant if invariant in failures]
    for invariant in broken:
        click.echo(f"\n{report(shortest(failures[invariant][:SHRUNK]), every_call)}")
    total = sum(map(len, failures.values()))
    click.echo(
        f"\n{total:,} of {tried:,} schedules failed, in {seconds:.0f} s on {jobs} processes."
    )
    for invariant in broken:
        found = failures[invariant]
        listed = " ".join(map(str, found[:10]))
        click.echo(f"  {invariant.value:>2} {invariant.name:<20}{len(found):>6,}  seeds {listed}")
    sys.exit(1 if failures else 0)


def soak(seeds, deadline, jobs):
    """Return how many seeds were tried, and those that broke each invariant."""
    tried, failures = 0, defaultdict(list)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        pending = []
        while True:
            while seeds and len(pending) < 2 * jobs and time.monotonic() < deadline:
                batch, seeds = seeds[:BATCH], seeds[BATCH:]
                pending.append(pool.submit(search, batch))
                tried += len(batch)
            if not pending:
                return tried, failures
            for seed, invariant in pending.pop(0).result().items():
                failures[invariant].append(seed)


def search(seeds):
    """Return the invariant that each failing seed breaks."""
    with laboratory() as root:
        results = (explore(seed, root) for seed in seeds)
        return {r.schedule.seed: r.violation.invariant for r in results if r.violation}


def shortest(seeds):
    """Play the seeds, shrink those that fail, and return the result with the shortest trace."""
    with laboratory() as root:
        results = [explore(seed, root) for seed in seeds]
        shrunk = [shrink(result, root) if result.violation else result for result in results]
    return min(shrunk, key=lambda result: len(result.trace))
