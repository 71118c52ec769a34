"""The report for people: progress, then the failures, a table, and a verdict for each target."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich import box, progress
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from modfs import Capability
from modfs.cli.common import printable
from modfs_conformance.results import Check, Outcome, Report, Result, counted, names

_WIDTH_WHEN_PIPED = 120
_OTHER_CASES_SHOWN = 8


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[Check, int, int], None]]:
    """Yield a callback that shows the running check, on a terminal only."""
    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda check, done, total: bar.update(
            task, description=check.area, completed=done, total=total
        )


def show(reports: Sequence[Report], seed: int, seconds: float) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = max(_WIDTH_WHEN_PIPED, 20 * (len(reports) + 1))
    for report in reports:
        _show_failures(console, report)
    console.print(_table(reports))
    for report in reports:
        _show_verdict(console, report)
    totals = Counter(result.outcome for report in reports for result in report.results)
    summary = ", ".join(f"{totals[outcome]} {outcome}" for outcome in Outcome)
    style = "bold red" if totals[Outcome.FAILED] else "bold green"
    console.print(f"\n{summary} in {seconds:.0f} s (seed {seed})", style=style)


def _show_failures(console: Console, report: Report) -> None:
    """Show each broken rule once, with its first failing case in full."""
    by_rule: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in report.having(Outcome.FAILED):
        by_rule[result.check.area, result.check.rule].append(result)
    for first, *others in by_rule.values():
        heading = f"FAILED on {report.label}  {first.check.id}"
        console.print(printable(heading), style="bold red", soft_wrap=True)
        console.print(f"  Rule: {first.check.rule}", style="bold", soft_wrap=True)
        for line in first.detail.split("\n"):
            console.print(f"  {printable(line)}", soft_wrap=True)
        if others:
            console.print(f"  It also fails in {counted(len(others), 'other case')}:")
            for other in others[:_OTHER_CASES_SHOWN]:
                console.print(f"    {printable(other.check.name)}", soft_wrap=True)
            if len(others) > _OTHER_CASES_SHOWN:
                console.print("    ... (--json has them all)")
        console.print()


def _table(reports: Sequence[Report]) -> Table:
    table = Table("area", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for report in reports:
        table.add_column(printable(report.label), overflow="fold")
    for area in sorted({result.check.area for report in reports for result in report.results}):
        table.add_row(area, *(_cell(report, area) for report in reports))
    return table


def _cell(report: Report, area: str) -> Text:
    counts = Counter(result.outcome for result in report.results if result.check.area == area)
    passed, failed = counts[Outcome.PASSED], counts[Outcome.FAILED]
    if failed:
        return Text(f"{failed} of {passed + failed} FAILED", "bold red")
    if passed:
        return Text(f"{passed} passed", "green")
    return Text("n/a" if counts else "-", "dim")


def _show_verdict(console: Console, report: Report) -> None:
    console.print(f"\n{printable(report.root)}", style="bold", soft_wrap=True)
    facts = Table.grid(padding=(0, 2))
    if report.capabilities:
        facts.add_row("Declares", ", ".join(names(report.capabilities)))
    if unrun := [result.check for result in report.having(Outcome.NOT_APPLICABLE)]:
        facts.add_row("Not applicable", _reasons(unrun, report.capabilities))
    style = "green" if report.verdict.startswith(("safe", "conforms")) else "yellow"
    facts.add_row(report.subject, Text(report.verdict, style))
    console.print(Padding.indent(facts, 2))


def _reasons(unrun: list[Check], declared: Capability) -> str:
    reasons = Counter(
        check.obstacle(declared) if check.needs & ~declared else "only for stores that declare less"
        for check in unrun
    )
    return "\n".join(f"{counted(n, 'check')}: {reason}" for reason, n in reasons.most_common())
