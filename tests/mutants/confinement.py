"""Keeping a mutant from harming the machine. It may well try to delete `/`.

Landlock binds root too, needs no privilege, and passes to every thread and child.
"""

import ctypes
import os
import resource
import signal
import struct
import sys

LIMITS = {resource.RLIMIT_DATA: 4 << 30, resource.RLIMIT_FSIZE: 1 << 30, resource.RLIMIT_CORE: 0}

_LEAST_VERSION = 3  # Of Linux 6.2: the first that can forbid truncating a file.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_NAMES = sum(1 << bit for bit in range(4, 14))  # Remove, make and move, of every kind.
_EVERY_CHANGE = _WRITE_FILE | _CHANGE_NAMES | _TRUNCATE
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def is_available():
    if sys.platform != "linux":
        return False
    return _libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _LEAST_VERSION


def confine(directory):
    """From now on, change nothing outside `directory`, have no privilege, and end with the parent.

    The process must have one thread.
    """
    for kind, limit in LIMITS.items():
        hard = resource.getrlimit(kind)[1]
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (limit, limit))
    _call(_libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_libc.capset, struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    _call(_libc.prctl, _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)

    ruleset = _call(_libc.syscall, _CREATE_RULESET, struct.pack("Q", _EVERY_CHANGE), 8, 0)
    for path, allowed in (directory, _EVERY_CHANGE), (os.devnull, _WRITE_FILE | _TRUNCATE):
        place = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, place)
        _call(_libc.syscall, _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(place)
    _call(_libc.syscall, _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(function, *arguments):
    result = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(
            ctypes.get_errno(), f"a mutant cannot be confined: {function.__name__} failed"
        )
    return result
