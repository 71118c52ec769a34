"""Whatever else could make two runs of one schedule differ: time, ids, pids, threads and cores."""

import logging
import os
import secrets
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import modfs
import modfs.checkpoint
import modfs.cli.sync
from tests.simulator import stores


@contextmanager
def replaced(module, **values):
    before = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)


@contextmanager
def replaced_in_modfs(name, value):
    """Replace a global in each module that has it, even one that imports it meanwhile."""

    def holders():
        modules = [m for key, m in list(sys.modules.items()) if key.startswith("modfs")]
        return [module for module in modules if name in vars(module)]

    original = getattr(holders()[0], name)
    for module in holders():
        setattr(module, name, value)
    try:
        yield
    finally:
        for module in holders():
            setattr(module, name, original)


@contextmanager
def laboratory():
    """Prepare this interpreter for any number of simulations, and yield a path for their disk."""
    modfs.load_plugin(stores.__name__)
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=in_memory))
        stack.enter_context(replaced_in_modfs("map_in_threads", _map_in_any_order))
        stack.enter_context(replaced_in_modfs("MIN_SHARD_SIZE", 1))  # Two shards from 64 bytes.
        stack.enter_context(replaced_in_modfs("local_threads", lambda: 2))
        if "modfs.checkpoint.saving.heartbeat" in sys.modules:  # Release 8cec030 has none.
            stack.enter_context(replaced_in_modfs("Heartbeat", _NoHeartbeat))
        if backlog := sys.modules.get("modfs.checkpoint.manager.tiers.backlog"):
            stack.enter_context(replaced_in_modfs("MIN_STILL_SIZE", 1))
            stack.enter_context(replaced(backlog, PAUSE=0))
            stack.enter_context(mock.patch.object(backlog.Backlog, "_start", _upload_now_or_later))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield f"{os.path.realpath(scratch)}/disk"


@contextmanager
def governed_by(scheduler):
    """Give the clock, randomness and process ids to a scheduler."""

    def sleep(seconds):
        scheduler.now += int(seconds * 1e9)

    def random_bytes(count):
        return scheduler.dice.randbytes(count)

    def getpid():
        return scheduler.current.pid if scheduler.current else 1

    claims = sys.modules.get("modfs.checkpoint.manager.claims")
    getattr(claims, "_unshared", set()).clear()  # Another schedule may draw the same tokens.
    with (
        replaced(
            time, time=lambda: scheduler.now / 1e9, time_ns=lambda: scheduler.now, sleep=sleep
        ),
        replaced(secrets, token_hex=lambda count=32: random_bytes(count).hex()),
        replaced(os, urandom=random_bytes, getpid=getpid),
    ):
        yield


class _NoHeartbeat:
    """The real one beats by the real clock. A stalled process would not beat either."""

    def __init__(self, notice):
        pass

    def stop(self, *, wait=True):
        pass


def _upload_now_or_later(backlog):
    """Stand in for the thread: it gets through its work at once, or not before somebody waits."""
    if stores.Stores.active.scheduler.dice.random() < 0.4:
        backlog._work(is_patient=False)
    else:
        backlog._has_thread = False


def _map_in_any_order(function, items, threads):
    """Stand in for `map_in_threads`: one item at a time, in an order that the seed fixes."""
    work = list(items)
    order = list(range(len(work)))
    order.sort(key=lambda index: _name_of(work[index]))  # They may have come from a set.
    stores.Stores.active.scheduler.dice.shuffle(order)
    results = {index: function(work[index]) for index in order}
    return [results[index] for index in range(len(work))]


def _name_of(item):
    name = getattr(item, "name", item)
    return name if isinstance(name, str) else ""
