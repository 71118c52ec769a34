"""Warnings that point at the user's line, however deep in modfs they arise."""

import sys
import warnings


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "modfs":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
