"""The simulator repeats itself, hides nothing of the plugins, and uses all that it has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import modfs
from tests.simulator.chance import WITH_OPTIONS
from tests.simulator.report import report
from tests.simulator.schedule import Fault, Operation
from tests.simulator.simulation import explore, replay

CHECKOUT = Path(__file__).parent.parent.parent
TELL_ALL = """
from tests.simulator.environment import laboratory
from tests.simulator.report import report
from tests.simulator.simulation import explore

with laboratory() as disk:
    for seed in *range(30), *range(1_000_000, 1_000_008):
        print(report(explore(seed, disk), every_call=True).partition("Replay:")[0])
"""


def simulator(*arguments):
    command = [sys.executable, "-m", "tests.simulator", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=120)


def test_a_seed_gives_one_schedule_whatever_the_hash_seed(run_python):
    first, second = (
        run_python(TELL_ALL, cwd=CHECKOUT, env=os.environ | {"PYTHONHASHSEED": hash_seed})
        for hash_seed in ("1", "2")
    )
    assert first.count("\n") > 4000
    assert first.splitlines() == second.splitlines()


def test_a_played_schedule_replays_call_for_call(disk):
    for seed in *range(20), *range(WITH_OPTIONS, WITH_OPTIONS + 5):
        result = explore(seed, disk)
        assert replay(result.schedule, disk).trace == result.trace


def test_the_seeds_use_every_fault_and_every_operation(disk):
    faults, kinds = set(Fault), set(Operation.__subclasses__())
    for seed in *range(WITH_OPTIONS, WITH_OPTIONS + 20), *range(300):
        schedule = explore(seed, disk).schedule
        faults -= {event.fault for event in schedule.events.values()}
        kinds -= {type(o) for process in schedule.processes for o in process.operations}
        if not (faults or kinds):
            return
    pytest.fail(f"never used: {faults | kinds}")


@pytest.mark.parametrize(("simulated", "real"), [("flat", "memory"), ("disk", "file")])
def test_a_simulated_store_can_do_all_that_its_plugin_can(simulated, real, disk):
    assert modfs.capabilities(f"{simulated}://any/") == modfs.capabilities(f"{real}:///")


def test_the_command_replays_a_seed(disk):
    result = simulator("--seed", "0", "--every-call")
    assert (result.returncode, result.stdout) == (0, report(explore(0, disk), True) + "\n")


def test_the_command_tries_as_many_schedules_as_asked():
    result = simulator("--schedules", "2", "--jobs", "1")
    assert (result.returncode, result.stdout.count("0 of 2 schedules failed")) == (0, 1)


def test_the_command_must_be_told_how_long_to_run():
    result = simulator()
    assert result.returncode == 2
    assert "--schedules" in result.stderr
