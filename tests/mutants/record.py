"""The reasons why some mutants survive, which are kept in `survivors/`."""

import enum
import tomllib
from pathlib import Path

FOLDER = Path(__file__).with_name("survivors")


class Label(enum.StrEnum):
    HARMLESS = "harmless"
    """A caller gets the same results, or others that are just as right."""
    UNPROMISED = "unpromised"
    """A caller could be worse off, in a way of which the ABI and the contract say nothing."""
    MISSED = "missed"
    """It breaks a promise, and the suite does not notice."""


def labels_of(subject, folder=FOLDER):
    """Return the label of each recorded survivor, by its name."""
    path = folder / f"{subject}.toml"
    labels = {}
    for label, groups in tomllib.loads(path.read_text() if path.exists() else "").items():
        for group in groups:
            if not group.get("reason", "").strip():
                raise ValueError(f"{path} has a group of mutants without a reason")
            for name in group["mutants"]:
                if name in labels:
                    raise ValueError(f"{path} explains this mutant twice: {name}")
                labels[name] = Label(label)
    return labels
