"""The inside of a bench: the suite's own session, which forks before it imports any plugin."""

import contextlib
import gc
import hashlib
import importlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from modfs.files.travel import Setup
from modfs.registry.installed import entry_points
from modfs_conformance.children import Child
from modfs_conformance.probes.interface import supplied_by
from modfs_conformance.running import session
from modfs_conformance.running.probing import PackedProbes
from modfs_conformance.store import StoreTarget
from tests.mutants import stores
from tests.mutants.bench import ELSEWHERE, FORK_SERVER, START, Outcome
from tests.mutants.confinement import confine
from tests.mutants.watchdog import Watchdog, cpu_seconds

_POLL_SECONDS = 0.1
_LIMITS_OF_START = 5.0, 10.0
_MUTATED = {"modfs_posix", "modfs_memory", "modfs_sqlite", "modfs.object_store"}
_IMPORTED_ONCE = "mmap", "sqlite3", "modfs.runtime", "concurrent.futures.thread"


def main():
    boss = Connection(int(sys.argv[1]))
    store, keyword, top = boss.recv()
    for name in _IMPORTED_ONCE:
        importlib.import_module(name)
    entry_points("modfs.filesystems")
    worker = _Worker(boss, store, top)
    probes = PackedProbes.of(worker.probes)
    workload = session.Workload(worker.target.checks, keyword, worker.target, probes)
    session.serve(_Scripted(worker.script()), top / "work", Setup.capture(), workload)


class _Scripted:
    """Stands for a session's connection. A generator yields the requests, and gets the replies."""

    def __init__(self, script):
        self._script = script
        self._request = next(script)

    def send(self, reply):
        try:
            self._request = self._script.send(reply)
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def recv(self):
        return self._request


class _Worker:
    def __init__(self, boss, store, top):
        self._boss, self._store = boss, store
        self._code, self._work = top / "code", top / "work"
        root, self.probes = stores.equip(store, self._work / "data")
        self.target = StoreTarget(root, seed=0)

    def script(self):
        listing = yield
        assert not listing.failure, listing.failure
        assert not _MUTATED & set(sys.modules), "a plugin was imported before it could be changed"
        self._checks = {check.id: check for check in listing.value}
        self._boss.send(self._digests())
        importlib.import_module(f"{self.target.checks}._content").big()  # Once for all forks.
        gc.freeze()
        while True:
            job = self._boss.recv()
            self._clear()
            with self._edited(job.edits):
                results, sender = Pipe(duplex=False)
                if not (pid := os.fork()):
                    yield from self._as_mutant(job, sender)
                sender.close()
                try:
                    outcomes = list(self._follow(job, pid, results))
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(pid, signal.SIGKILL)
                    os.kill(pid, signal.SIGKILL)  # It may not have had its own group yet.
                    os.waitpid(pid, 0)
                    results.close()
            self._boss.send(outcomes)

    def _as_mutant(self, job, sender):
        os.setpgid(0, 0)
        self._boss.close()
        confine(self._work)
        lines = _trace({str(self._code / path): path for path in job.traced})
        requests = {START: self._start} | {name: self._checks[name] for name in job.checks}
        for name, request in requests.items():
            lines.clear()
            before = cpu_seconds()
            reply = yield request
            cpu = cpu_seconds() - before
            offers = frozenset(reply.value or () if name == START else ())
            sender.send(Outcome(name, reply.failure, cpu, frozenset(lines), offers))
            if reply.failure:
                break
        os._exit(0)

    def _start(self):
        stores.load(self._store)
        given = self.target.prepare(), supplied_by(self.probes)
        return frozenset(id for id, check in self._checks.items() if not check.obstacle(*given))

    def _follow(self, job, pid, results):
        for name, limits in {START: _LIMITS_OF_START, **job.checks}.items():
            yield (outcome := self._await(name, pid, results, Watchdog(pid, *limits)))
            if outcome.failure:
                return

    def _await(self, name, pid, results, watchdog):
        while not (ready := wait([results, self._boss], _POLL_SECONDS)):
            if complaint := watchdog.complaint(_POLL_SECONDS):
                return Outcome(name, complaint)
        if self._boss in ready:
            raise EOFError
        try:
            return results.recv()
        except EOFError:
            return Outcome(name, "The process crashed.")

    @contextlib.contextmanager
    def _edited(self, edits):
        originals = {path: (self._code / path).read_text() for path in edits}
        self._write(edits)
        yield
        self._write(originals)

    def _write(self, texts):
        for path, text in texts.items():
            (self._code / path).write_text(text)
            # Bytecode passes for fresh if the source has the same size and second.
            Path(importlib.util.cache_from_source(self._code / path)).unlink(missing_ok=True)

    def _clear(self):
        for path in self._work.iterdir():
            if path.name in (session.JOURNAL, session.OUTPUT):
                path.write_bytes(b"")
            else:
                _remove(path)
        (self._work / "data").mkdir()

    def _digests(self):
        """Digest the module of each check."""
        folder = Path(importlib.util.find_spec(self.target.checks).origin).parent
        areas = {
            path.stem: hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            for path in folder.rglob("[!_]*.py")
        }
        return {name: areas[check.area] for name, check in self._checks.items()}


def _trace(files):
    """Return a set that gains each line of these files as it runs."""
    lines = set()

    def on_line(frame, event, argument):
        lines.add(f"{files[frame.f_code.co_filename]}:{frame.f_lineno}")
        return on_line

    def on_call(frame, event, argument):
        if frame.f_code is Child.__init__.__code__:
            lines.update([ELSEWHERE] if frame.f_locals["fork"] else [ELSEWHERE, FORK_SERVER])
        return on_line if frame.f_code.co_filename in files else None

    if files:
        threading.settrace(on_call)
        sys.settrace(on_call)
    return lines


def _remove(path):
    """Delete what a mutant left, which may be very deep or have any mode."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink()
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        subprocess.run(["chmod", "-R", "u+rwx", path], check=False)
        subprocess.run(["rm", "-rf", path], check=True)
