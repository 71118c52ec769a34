"""`python -m tests.mutants`: score the conformance suite on bugs that nobody chose."""

import contextlib
import math
import os
import queue
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from tests.mutants import confinement, record
from tests.mutants.bench import Bench
from tests.mutants.mutating import mutants_of
from tests.mutants.record import Label
from tests.mutants.stores import REPOSITORY, STORES, SUBJECTS
from tests.mutants.trials import Notes, Trial, Unsound

GOAL = 0.95
CAUGHT, UNEXPLAINED = "caught", "unexplained"
_COLUMNS = CAUGHT, *Label, UNEXPLAINED
_SAVED_EVERY = 100


@click.command()
@click.argument("subjects", nargs=-1, type=click.Choice(SUBJECTS))
@click.option("--match", default="", help="Take only the mutants whose names hold this text.")
@click.option("-k", "keyword", default="", help="Take only these checks, as the suite's -k does.")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=math.inf,
    help="CPU time for the checks of an unexplained mutant. By default it meets them all.",
)
@click.option(
    "--recheck",
    type=click.FloatRange(0),
    default=0.25,
    show_default=True,
    help="CPU time for the checks of an explained survivor, likeliest first. It may be inf.",
)
@click.option("--again", is_flag=True, help="Trust no result of an earlier run.")
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Processes to use.")
@click.option(
    "--notes",
    "notes_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default=REPOSITORY / "build/mutants.json",
    help="Where results are kept between runs.",
)
@click.option(
    "--survivors",
    type=click.Path(file_okay=False, exists=True, path_type=Path),
    default=record.FOLDER,
    help="The folder that explains them.",
)
def main(subjects, match, keyword, seconds, recheck, again, jobs, notes_path, survivors):
    """Run the conformance suite on each mutant of the SUBJECTS, or of them all.

    The status is 1 if a survivor has no explanation, if an explanation has no survivor, or if a
    whole run catches under 95% of the mutants that break a promise.
    """
    if not confinement.is_available():
        raise click.ClickException(
            "a mutant may delete any file, so it runs only under Landlock, which needs Linux 6.2 "
            "or newer; use a virtual machine"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # To clean up, as Ctrl-C does.
    is_whole = not (subjects or match or keyword)
    mutants = {subject: _mutants(subject, match) for subject in subjects or SUBJECTS}
    labels = {
        name: label
        for subject in mutants
        for name, label in record.labels_of(subject, survivors).items()
        if match in name
    }
    every = [mutant for group in mutants.values() for mutant in group]
    if not every:
        raise click.UsageError(f"No mutant's name holds {match!r}.")

    def budget(mutant):
        return recheck if mutant.name in labels else seconds

    notes, catches = Notes(notes_path), {}
    if again:
        notes.passes.clear()
    try:
        for store, paths in STORES.items():
            if alive := [one for one in every if one.path in paths and one.name not in catches]:
                catches |= _try_on(store, alive, notes, keyword, jobs, again, budget)
    except Unsound as error:
        raise click.ClickException(f"with nothing mutated, {error}") from None
    finally:
        notes.save()

    complaints = list(_complaints(every, catches, labels))
    click.echo("\n".join(complaints))
    score = _show_table(mutants, catches, labels)
    if is_whole and score < GOAL:
        raise click.ClickException(f"the suite must catch {GOAL:.0%} of those that break a promise")
    sys.exit(1 if complaints else 0)


def _mutants(subject, match):
    found = (mutants_of(path, (REPOSITORY / path).read_text()) for path in SUBJECTS[subject])
    return [mutant for group in found for mutant in group if match in mutant.name]


def _try_on(store, mutants, notes, keyword, jobs, again, budget):
    """Return the catches on one store, by the mutants' names."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(jobs))
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        benches = [stack.enter_context(Bench(store, keyword)) for _ in range(jobs)]
        trial = Trial(store, benches[0], notes)
        free = queue.SimpleQueue()
        for bench in benches:
            free.put(bench)

        def attempt(mutant):
            if not again and (catch := trial.known_catch(mutant)):
                return catch
            bench = free.get()
            try:
                return trial.attempt(mutant, bench, budget(mutant))
            finally:
                free.put(bench)

        catches = {}
        results = zip(mutants, pool.map(attempt, mutants), strict=True)
        for count, (mutant, catch) in enumerate(results, 1):
            if catch:
                catches[mutant.name] = catch
            if count % _SAVED_EVERY == 0 or count == len(mutants):
                click.echo(
                    f"{store}: {len(catches)} of {count} caught, of {len(mutants)}", err=True
                )
                notes.save()
        return catches


def _complaints(mutants, catches, labels):
    for mutant in mutants:
        if mutant.name not in catches and mutant.name not in labels:
            yield f"Unexplained survivor at {mutant.path}:{mutant.lines[0]}\n  {mutant.name}"
    names = {mutant.name for mutant in mutants}
    for name in labels:
        if name in catches:
            yield f"Stale explanation, since {catches[name].check} catches\n  {name}"
        elif name not in names:
            yield f"Stale explanation, since there is no longer a mutant\n  {name}"


def _show_table(mutants, catches, labels):
    """Print the counts, and return the share caught of all that may break a promise."""
    rows = {
        subject: Counter(
            CAUGHT if mutant.name in catches else labels.get(mutant.name, UNEXPLAINED)
            for mutant in group
        )
        for subject, group in mutants.items()
    }
    rows["all"] = sum(rows.values(), Counter())
    click.echo(" " * 12 + "".join(f"{title:>12}" for title in ("mutants", *_COLUMNS, "score")))
    for subject, counts in rows.items():
        breaking = counts[CAUGHT] + counts[Label.MISSED] + counts[UNEXPLAINED]
        score = counts[CAUGHT] / breaking if breaking else 1.0
        cells = counts.total(), *(counts[column] for column in _COLUMNS), f"{score:.1%}"
        click.echo(f"{subject:12}" + "".join(f"{cell:>12}" for cell in cells))
    return score
