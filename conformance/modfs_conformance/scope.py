"""What a run on a store tried, and what it did not, in plain words."""

from __future__ import annotations

from modfs import Capability
from modfs_conformance.results import LARGE, Outcome, Report, Scope

_WITHOUT = {
    "power_cut": "power loss: a store that keeps nothing on disk would pass (no power_cut probe)",
    "outage": "a back end that fails for a moment (no outage probe)",
    "usage": "space that is lost where no listing shows it (no usage probe)",
    "spare_store": "changes at the very root of a store (no spare_store probe)",
    LARGE: "offsets past 2 and 4 GiB, and listings of over 10,000 entries (no --large)",
}
_READ_ONLY = "any file or listing larger than those in the tree, and any failure of the store"
_ALWAYS = "clients on several machines"


def scope_of(report: Report, complete: bool) -> Scope:
    ran = [result for result in report.results if result.outcome is not Outcome.NOT_APPLICABLE]
    passed = [result.findings for result in report.having(Outcome.PASSED)]
    used = {result.check.aid for result in ran}
    if Capability.WRITE in report.capabilities:
        untested = [
            words if aid not in report.aids else words.partition(" (no ")[0]
            for aid, words in _WITHOUT.items()
            if aid not in used
        ]
    else:
        untested = [_READ_ONLY]
    if not complete:
        untested.insert(0, "whatever the checks that did not run would show")
    if used - {"", LARGE}:
        untested += report.untested_by_probes
    return Scope(
        max((findings.largest_file for findings in passed), default=0),
        max((findings.largest_listing for findings in passed), default=0),
        list(dict.fromkeys(caveat for result in ran for caveat in result.findings.caveats)),
        [*untested, _ALWAYS],
    )
