"""A result as text."""

import os
import re
import traceback

_LONG_ID = re.compile(r"([0-9a-f]{4})[0-9a-f]{12,}")


def report(result, every_call=False):
    """Tell a schedule's story. Calls that only look, and meet no fault, are left out of it."""
    schedule, violation = result.schedule, result.violation
    options = ", ".join(f"{name}={value}" for name, value in (schedule.retention or {}).items())
    source = f"a run ({options or 'keeping all'})" if schedule.is_run else "a checkpoint"
    source += ", saved incrementally" * schedule.incremental
    source += f", with local tiers (max_lag={schedule.max_lag})" * schedule.is_tiered
    text = [
        f"Seed {schedule.seed}: /source is {source} on {schedule.source_store}://, "
        f"and /backup is on {schedule.backup_store}://.",
        "",
    ]
    for line in result.trace:
        if every_call or line.fault or not line.is_minor:
            outcome = f": {line.outcome}" if line.outcome else ""
            fault = f"  <-- {line.fault.value}" if line.fault else ""
            text.append(f"  {line.process:<12}{line.text}{outcome}{fault}")
    if violation:
        invariant = violation.invariant
        text += ["", f"Invariant {invariant.value}, {invariant.name}, is broken: {violation}."]
        if violation.__cause__:
            text += ["".join(traceback.format_exception(violation.__cause__))]
        text += [f"Replay: {replay_command(schedule.seed)}"]
    return _LONG_ID.sub(r"\1", "\n".join(text))


def replay_command(seed):
    names = [name for name in ("PYTHONPATH", "PYTHONHASHSEED") if name in os.environ]
    settings = "".join(f"{name}={os.environ[name]} " for name in names)
    safe_path = "-P " if "PYTHONPATH" in names else ""
    return f"{settings}.venv/bin/python {safe_path}-m tests.simulator --seed {seed}"
