"""Finding the check that catches a mutant, at the least cost, and making sure that it does."""

import hashlib
import json
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.mutants.bench import ELSEWHERE, FORK_SERVER, START, Job
from tests.mutants.stores import REPOSITORY, STORES

_TIMEOUT = 60.0
_UNMEASURED_LIMITS = 300.0, _TIMEOUT
_REPEATS = 2
_BOOST = 10
_FORK_SERVER_SECONDS = 0.5


class Unsound(Exception):
    """A check fails with nothing mutated, so its failures would prove nothing."""


class Notes:
    """What earlier runs found out. Deleting the file costs only time."""

    def __init__(self, path):
        self._path = path
        known = json.loads(path.read_text()) if path.exists() else {}
        self.profiles = defaultdict(dict, known.get("profiles", {}))
        """By store and check: what it costs, and the lines that it runs."""
        self.catches = known.get("catches", {})
        """By mutant's name: the digest of its passage, the store, the check, its digest and why."""
        self.passes = known.get("passes", {})
        """By store and digest of a passage: the checks that it passed, as digests."""

    def save(self):
        self._path.parent.mkdir(parents=True, exist_ok=True)
        known = {name: dict(getattr(self, name)) for name in ("profiles", "catches", "passes")}
        self._path.with_suffix(".new").write_text(json.dumps(known))
        self._path.with_suffix(".new").replace(self._path)


class Catch(NamedTuple):
    passage: str
    store: str
    check: str
    check_digest: str
    failure: str


def digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]


class Trial:
    """The suite on one store, for any number of benches at once."""

    def __init__(self, store, bench, notes):
        self._store, self._notes = store, notes
        self._digests = {START: "", **bench.checks}
        self._profiles = self._profile(bench)
        self._lines = {name: set(profile["lines"]) for name, profile in self._profiles.items()}
        self._is_sound_alone = {START}
        self._catchers = defaultdict(Counter)
        for name, catch in notes.catches.items():
            self._catchers[name.partition(":")[0]][Catch(*catch).check] += 1

    def known_catch(self, mutant):
        """Return an earlier run's catch, if neither the passage nor the check has changed."""
        if catch := self._last_catch(mutant):
            now = digest(mutant.passage), self._store, catch.check, self._digests.get(catch.check)
            return catch if catch[:4] == now else None
        return None

    def attempt(self, mutant, bench, seconds):
        """Run up to so many CPU seconds of checks on a mutant. Return the catch, or None."""
        key = digest(self._store, mutant.name, mutant.passage)
        passed = set(self._notes.passes.get(key, "").split())
        checks = self._within(seconds, self._likeliest_first(mutant))
        checks = [name for name in [START, *checks] if self._token(name) not in passed]
        while checks:
            *passing, last = self._run(bench, checks, mutant)
            if last.failure and self._is_confirmed(last, mutant, bench):
                failure = last.failure.strip().splitlines()[-1][:200]
                check = last.check, self._digests[last.check]
                catch = Catch(digest(mutant.passage), self._store, *check, failure)
                self._notes.catches[mutant.name] = catch
                self._catchers[mutant.name.partition(":")[0]][last.check] += 1
                return catch
            passed |= {self._token(outcome.check) for outcome in passing}
            passed |= set() if last.failure else {self._token(last.check)}
            checks = checks[checks.index(last.check) + 1 :] if last.check in checks else []
        if (old := self._last_catch(mutant)) and old.store == self._store:
            del self._notes.catches[mutant.name]
        self._notes.passes[key] = " ".join(passed)
        return None

    def _run(self, bench, checks, mutant=None, patient=False):
        limits = {name: self._limits(name, patient) for name in checks if name != START}
        edits = {mutant.path: mutant.source} if mutant else {}
        outcomes = bench.run(Job(limits, edits))
        start = outcomes[0]
        # As with `--require`: a mutant cannot escape a check by dropping a capability.
        if not start.failure and start.offers | {START} != set(self._profiles):
            return [start._replace(failure="It declares other capabilities.")]
        return outcomes

    def _is_confirmed(self, outcome, mutant, bench):
        """Whether the check fails again by itself, and passes by itself without the mutant."""
        name = outcome.check
        if name not in self._is_sound_alone:
            if self._run(bench, [name], patient=True)[-1].failure:
                return False
            self._is_sound_alone.add(name)
        repeats = (self._run(bench, [name], mutant, patient=True)[-1] for _ in range(_REPEATS))
        return any(repeat.failure for repeat in repeats)

    def _limits(self, name, patient):
        """A sleeper is suspected early, and caught only once the suite would have given up."""
        return 2 + 5 * self._cost(name), _TIMEOUT if patient else 5

    def _likeliest_first(self, mutant):
        """Return the checks that could tell a mutant from the original."""
        lines = {f"{mutant.path}:{line}" for line in mutant.lines}
        is_everywhere = bool(lines & self._lines[START])
        uses = {f"{mutant.path}:{line}" for line in mutant.uses}
        lines.add(ELSEWHERE)
        reaching = {name for name, run in self._lines.items() if is_everywhere or lines & run}
        last_catch = self._last_catch(mutant)
        catchers = self._catchers[mutant.name.partition(":")[0]]
        covered, repeats, ranks = defaultdict(set), Counter(), {}
        for name in sorted(reaching - {START}, key=self._cost):
            area, run = name.partition(":")[0], self._lines[name]
            cost = self._cost(name) / (1 + _BOOST * (catchers[name] + bool(uses & run)))
            if run <= covered[area] and not (catchers[name] or ELSEWHERE in run):
                repeats[area] += 1  # It seldom sees more than the cheaper ones of its area did.
                cost *= 1 + repeats[area]
            covered[area] |= run
            is_last_catch = bool(last_catch) and last_catch.check == name
            ranks[name] = not is_last_catch, cost
        return sorted(ranks, key=ranks.get)

    def _last_catch(self, mutant):
        known = self._notes.catches.get(mutant.name)
        return known and Catch(*known)

    def _cost(self, name):
        return self._profiles[name]["cpu"]

    def _within(self, seconds, checks):
        for count, name in enumerate(checks):
            seconds -= self._cost(name)
            if seconds < 0:
                return checks[: count or 1]
        return checks

    def _token(self, name):
        return digest(name, self._digests[name])[:7]

    def _profile(self, bench):
        """Run each new or changed check with nothing mutated, noting its cost and its lines."""
        files = tuple(STORES[self._store])
        code = digest(*((REPOSITORY / path).read_text() for path in files))
        profiles = self._notes.profiles[self._store]
        offers = bench.run(Job({}, {}))[0].offers
        stale = [
            name
            for name in bench.checks
            if name in offers and profiles.get(name, {}).get("of") != [code, self._digests[name]]
        ]
        for outcome in bench.run(Job(dict.fromkeys(stale, _UNMEASURED_LIMITS), {}, files)):
            if outcome.failure:
                raise Unsound(f"{outcome.check} fails on {self._store}:\n{outcome.failure}")
            profiles[outcome.check] = {
                "of": [code, self._digests[outcome.check]],
                "cpu": outcome.cpu + _FORK_SERVER_SECONDS * (FORK_SERVER in outcome.lines),
                "lines": sorted(outcome.lines),
            }
        return {name: profiles[name] for name in [START, *offers]}
