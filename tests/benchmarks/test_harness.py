import subprocess
import sys
from collections import Counter
from itertools import pairwise, permutations
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import harness, memory, raw
from benchmarks.harness import CHECKOUT, MIB, Bench, measure, scratch_directory


@pytest.fixture
def taking(monkeypatch):
    """Make actions that advance the harness's clock by each of the given seconds in turn."""
    elapsed = []
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: sum(elapsed)))
    monkeypatch.setattr(harness, "gc", SimpleNamespace(collect=lambda: None))

    def action(*seconds):
        remaining = iter(seconds)
        return lambda: elapsed.append(next(remaining))

    return action


def test_warm_up_set_up_and_tear_down_are_not_timed(taking):
    samples = measure({"a": taking(100, 1, 2)}, 2, taking(7, 7, 7), taking(9, 9, 9))
    assert samples == {"a": [1, 2]}


@pytest.mark.usefixtures("taking")
@pytest.mark.parametrize("names", ["ab", "abc", "abcde", "abcdef"])
def test_everyone_goes_first_and_follows_everyone_else_equally_often(names):
    order, count = [], len(names)
    measure({name: lambda name=name: order.append(name) for name in names}, 2 * count)
    rounds = [order[start : start + count] for start in range(count, len(order), count)]
    assert all(sorted(each) == list(names) for each in rounds)
    assert Counter(each[0] for each in rounds) == dict.fromkeys(names, 2)
    pairs = Counter(pair for each in rounds for pair in pairwise(each))
    assert pairs == dict.fromkeys(permutations(names, 2), 2)


def test_targets_are_judged_by_the_ratio_of_medians(taking, tmp_path, capsys):
    bench = Bench(tmp_path)
    contenders = {
        "fast": taking(1, 1, 1, 1),
        "modfs": taking(2, 2, 90, 2),
        "slow": taking(4, 4, 4, 4),
    }
    bench.compare("Work", contenders, at_most={"fast": 1.5, "slow": 1}, rounds=3)
    assert [verdict.met for verdict in bench.verdicts] == [False, True]
    assert "MISSED  2.00x fast" in capsys.readouterr().out


def test_scratch_goes_even_when_a_group_fails():
    def fail():
        with scratch_directory() as scratch:
            (scratch / "file").touch()
            raise RuntimeError(scratch)

    with pytest.raises(RuntimeError) as failure:
        fail()
    assert not failure.value.args[0].exists()


def test_raw_baseline_moves_every_byte_in_equal_shares(tmp_path):
    state = {"large": np.arange(1000.0).reshape(10, 100), "small": np.arange(10, dtype=np.int8)}
    raw.save(tmp_path, state)
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [4005, 4005]
    np.testing.assert_equal(raw.load(tmp_path, state), state)


@pytest.mark.skipif(sys.platform != "linux", reason="direct reads need Linux")
def test_raw_direct_reads_give_every_byte():
    data = np.random.default_rng(0).bytes(MIB + 5)
    with scratch_directory() as directory:
        (directory / "file").write_bytes(data)
        assert raw.load_direct(directory, 3, MIB // 4) == [data]


def test_peak_memory_sees_a_freed_buffer_even_under_a_larger_parent(run_python):
    program = (
        "from benchmarks.memory import peak_memory\n"
        "before = peak_memory(); b'x' * (64 << 20); print(peak_memory() - before)"
    )
    ballast = b"x" * (256 * MIB)
    assert memory.peak_memory() > len(ballast)
    assert 56 * MIB < int(run_python(program, cwd=CHECKOUT)) < 72 * MIB


def run_benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=120)


def test_only_the_named_group_runs_and_the_status_tells_its_verdict():
    result = run_benchmarks("startup", "--rounds", "1")
    assert "of 1 targets met" in result.stdout, result.stderr
    assert result.returncode == ("MISSED" in result.stdout)


def test_unknown_group_is_refused_with_the_known_ones():
    result = run_benchmarks("strtup")
    assert result.returncode == 2
    assert "'strtup'" in result.stderr
    assert "startup" in result.stderr


def test_contenders_that_are_warm_run_only_the_timed_rounds(taking):
    assert measure({"a": taking(1, 2)}, 2, warm_up=False) == {"a": [1, 2]}
