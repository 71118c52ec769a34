"""What a power cut leaves of a directory, learnt from the system calls that change it.

Only what POSIX promises is kept: a file's bytes once the file is synced, and a change to a name
once its directory is. Any other change is kept or dropped, whatever its order.
"""

import errno
import os
import random
import shutil
import stat
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

from tests.simulator.environment import replaced
from tests.simulator.schedule import Fault

_real = SimpleNamespace(**vars(os))
# The plugin may hold a lock while it syncs, so no other process can run there.
_SYNCING = frozenset({Fault.ERROR, Fault.KILL, Fault.POWER_CUT})


@dataclass(eq=False)
class Inode:
    fd: int = -1
    """Held open, so that the content outlives its names, and the number is not used again."""
    is_dir: bool = False
    link_target: str | None = None
    synced_size: int = 0


@dataclass
class Change:
    """One system call's effect on names. It survives whole or not at all."""

    edits: list[tuple[Inode, str, Inode | None]]
    """Each is a directory, a name in it, and what the name then stands for."""
    is_synced: bool = False


class Drive:
    def __init__(self, root, scheduler):
        self._root = root
        self._scheduler = scheduler
        self._inodes = {}
        self._journal = []
        self._cuts = 0

    @contextmanager
    def attached(self):
        """Make the directory, watch it, and delete it afterwards."""
        os.mkdir(self._root)
        try:
            self._inode_at(self._root)
            with replaced(os, **self._system_calls()):
                yield self
        finally:
            self._wipe()

    def sync_all(self):
        for change in self._journal:
            change.is_synced = True
        for inode in self._inodes.values():
            inode.synced_size = os.fstat(inode.fd).st_size

    def lose_power(self):
        """Rebuild the directory as it might be found afterwards, and name what was lost."""
        self._cuts += 1
        dice = random.Random(f"{self._scheduler.seed} {self._cuts}")
        odds = dice.choice([0, 0.5, 0.8])
        names = {}
        for change in self._journal:
            if change.is_synced or dice.random() < odds:
                for directory, name, inode in change.edits:
                    names.setdefault(directory, {})[name] = inode
        before = self._sizes()
        survivors = list(self._survivors(self._root, self._inode_at(self._root), names, dice))
        with replaced(os, **{name: getattr(_real, name) for name in self._system_calls()}):
            self._wipe()
            os.mkdir(self._root)
        self._inode_at(self._root)
        for survivor in survivors:
            self._restore(*survivor)
        self.sync_all()
        after = self._sizes()
        return [
            f"{path} is {_fate(before.get(path), after.get(path))}"
            for path in sorted({*before, *after})
            if before.get(path) != after.get(path)
        ]

    def _survivors(self, path, directory, names, dice):
        for name, inode in sorted(names.get(directory, {}).items()):
            if inode is None:
                continue
            if inode.is_dir or inode.link_target:
                yield f"{path}/{name}", inode, None, None
                yield from self._survivors(f"{path}/{name}", inode, names, dice)
            else:
                now = os.fstat(inode.fd)
                size = dice.choice([inode.synced_size, now.st_size])
                yield f"{path}/{name}", inode, os.pread(inode.fd, size, 0), now.st_mtime_ns

    def _restore(self, path, inode, content, mtime):
        if inode.is_dir:
            os.mkdir(path)
        elif inode.link_target:
            os.symlink(inode.link_target, path)
        else:
            with open(path, "wb", opener=lambda *given: os.open(*given, 0o666)) as file:
                file.write(content)
            os.utime(path, ns=(mtime, mtime))

    def _sizes(self):
        return {
            f"{directory}/{name}".removeprefix(self._root): os.lstat(f"{directory}/{name}").st_size
            for directory, _, names in os.walk(self._root)
            for name in names
        }

    def _wipe(self):
        for inode in self._inodes.values():
            os.close(inode.fd)
        self._inodes, self._journal = {}, []
        shutil.rmtree(self._root)

    # Watching.

    def _system_calls(self):
        calls = {
            "open": self._open,
            "write": self._write,
            "copy_file_range": self._copy_file_range,
            "utime": self._utime,
            "fsync": self._fsync,
            "fdatasync": self._fsync,
            "mkdir": self._naming(_real.mkdir, lambda path, *_: [path]),
            "rmdir": self._naming(_real.rmdir, lambda path: [path]),
            "unlink": self._naming(_real.unlink, lambda path: [path]),
            "remove": self._naming(_real.remove, lambda path: [path]),
            "link": self._naming(_real.link, lambda old, new: [new]),
            "symlink": self._naming(_real.symlink, lambda target, new: [new]),
            "rename": self._naming(_real.rename, lambda old, new: [old, new]),
            "replace": self._naming(_real.replace, lambda old, new: [old, new]),
        }
        return {name: call for name, call in calls.items() if hasattr(_real, name)}

    def _naming(self, call, changed_paths):
        def watched(*arguments, **keywords):
            self._scheduler.check_alive()
            call(*arguments, **keywords)
            self._record(changed_paths(*arguments), keywords.get("dir_fd"))

        return watched

    def _open(self, path, flags, *arguments, dir_fd=None):
        if not flags & os.O_CREAT or self._inode_at(path, dir_fd):
            return _real.open(path, flags, *arguments, dir_fd=dir_fd)
        self._scheduler.check_alive()
        fd = _real.open(path, flags, *arguments, dir_fd=dir_fd)
        self._record([path], dir_fd)
        return fd

    def _write(self, fd, data):
        count = _real.write(fd, data)
        self._touch(self._inode_of(os.fstat(fd)))
        return count

    def _copy_file_range(self, source, fd, *arguments):
        count = _real.copy_file_range(source, fd, *arguments)
        self._touch(self._inode_of(os.fstat(fd)))
        return count

    def _utime(self, path, times=None, **keywords):
        if times is None:
            keywords.setdefault("ns", (self._scheduler.now, self._scheduler.now))
        _real.utime(path, times, **keywords)

    def _fsync(self, fd):
        now = os.fstat(fd)
        if not (inode := self._inode_of(now)):
            return
        what = "(a directory)" if inode.is_dir else "(a file)"
        _, event = self._scheduler.reach("fsync", what, _SYNCING, is_minor=True)
        if event:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        inode.synced_size = now.st_size
        for change in self._journal if inode.is_dir else ():
            if not change.is_synced:
                change.is_synced = any(edit[0] is inode for edit in change.edits)

    def _record(self, paths, dir_fd):
        edits = []
        for parent, name in (os.path.split(os.fspath(path).rstrip("/")) for path in paths):
            if directory := self._inode_of(os.stat(parent or ".", dir_fd=dir_fd)):
                self._touch(directory)
                edits.append((directory, name, self._inode_at(name, directory.fd)))
        self._journal.append(Change(edits))

    def _inode_of(self, status):
        return self._inodes.get((status.st_dev, status.st_ino))

    def _inode_at(self, path, dir_fd=None):
        """Return what a name stands for, and watch it from here on."""
        try:
            status = os.lstat(path, dir_fd=dir_fd)
        except FileNotFoundError:
            return None
        if stat.S_ISLNK(status.st_mode):
            return Inode(link_target=os.readlink(path, dir_fd=dir_fd))
        if not (inode := self._inode_of(status)):
            fd = _real.open(path, os.O_RDONLY, dir_fd=dir_fd)
            inode = Inode(fd, stat.S_ISDIR(status.st_mode))
            self._inodes[status.st_dev, status.st_ino] = inode
            self._touch(inode)
        return inode

    def _touch(self, inode):
        if inode:
            self._utime(inode.fd)


def _fate(size_before, size_after):
    if size_before is None:
        return "back"
    return "gone" if size_after is None else f"{size_after} bytes long, not {size_before}"
