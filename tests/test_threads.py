import threading

import pytest

from modfs.threads import map_in_threads


def test_calls_overlap_and_results_keep_their_order():
    barrier = threading.Barrier(4, timeout=30)

    def double(number):
        barrier.wait()
        return 2 * number

    assert map_in_threads(double, range(8), 4) == [0, 2, 4, 6, 8, 10, 12, 14]


def test_failure_stops_further_items():
    started = []

    def fail(number):
        started.append(number)
        raise KeyError(number)

    with pytest.raises(KeyError):
        map_in_threads(fail, range(100), 3)
    assert len(started) <= 3


def test_works_while_the_interpreter_exits(run_python):
    program = (
        "import atexit; from modfs.threads import map_in_threads;"
        "atexit.register(lambda: print(map_in_threads(abs, [-1, -2, -3], 3)))"
    )
    assert run_python(program) == "[1, 2, 3]\n"
