"""One worker for all the plugins, since starting one takes longer than most checks do."""

import modfs
from modfs_conformance.checks.stores.mishaps import _settling
from modfs_conformance.store import StoreTarget

PLUGIN = "tests.conformance.broken"


class MovableStore(StoreTarget):
    """A target whose copy in the worker follows it to a new root, the next time it is sent."""

    def move_to(self, root):
        super().__init__(root, seed=0)

    def __reduce__(self):
        return _copy_in_worker, (), vars(self)


_COPY = MovableStore("/", seed=0)


def _copy_in_worker():
    modfs.load_plugin(PLUGIN)  # Only here, so that no other test sees these schemes.
    _settling.SECONDS = 0  # None of them tidies up in the background.
    return _COPY
