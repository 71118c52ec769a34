import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, wait

import ml_dtypes
import numpy as np
import pytest

import modfs
from modfs import checkpoint
from modfs.checkpoint.frameworks.lookup import kind_named
from modfs.checkpoint.saving import queue, staging
from modfs.errors import InvalidArgument, PermissionDenied, ResourceExhausted
from modfs.threads import map_in_threads
from modfs_conformance import faults
from tests.checkpoint.support import assert_same, random_array


def state(n):
    return {"w": np.full(50_000, n), "n": n}


@pytest.fixture
def gate():
    """A save that is given `progress=gate.hold` stays in flight until `gate.set()`."""
    event = threading.Event()
    event.hold = lambda *_: event.wait(30)
    yield event
    event.set()


@pytest.fixture
def stages(monkeypatch):
    """A weak reference to each allocation of staging memory."""
    made, allocate = [], staging._allocate

    def record(size):
        made.append(weakref.ref(memory := allocate(size)))
        return memory

    checkpoint.release_staging()
    monkeypatch.setattr(staging, "_allocate", record)
    return made


def is_freed(reference):
    for thread in threading.enumerate():
        if thread.name == "modfs-save":
            thread.join()
    return reference() is None


def test_the_values_at_the_call_are_saved(root, gate):
    def make():
        big = random_array((1100, 1000))
        return {
            "big": big,
            "tied": big,
            "strided": random_array((300, 400), seed=1).T,
            "small": random_array((3, 4), ml_dtypes.bfloat16)[:, ::2],
            "half": random_array((300, 400), ml_dtypes.bfloat16).T,
            "scalar": np.array(3),
            "empty": np.empty((0, 2)),
            "list": [1, 2],
        }

    live = {**make(), "swapped": np.arange(5, dtype=">i4")}
    checkpoint.save_async(f"{root}/before", state(0), progress=gate.hold)
    future = checkpoint.save_async(f"{root}/c", live)
    assert isinstance(future, Future)
    assert not future.done()
    assert not future.cancel()
    live["list"].clear()
    for value in live.values():
        if isinstance(value, np.ndarray):
            value[...] = 0
    gate.set()
    assert future.result() is None
    loaded = checkpoint.load(f"{root}/c")
    assert_same(loaded, {**make(), "swapped": np.arange(5, dtype="i4")})
    assert loaded["tied"] is loaded["big"]


def test_staging_memory_is_reused(file_root, monkeypatch):
    checkpoint.save_async(file_root, state(1)).result()
    monkeypatch.setattr(staging, "_allocate", lambda size: pytest.fail("allocated again"))
    checkpoint.save_async(file_root, state(2)).result()
    assert_same(checkpoint.load(file_root), state(2))


@pytest.mark.parametrize("save", [checkpoint.save, checkpoint.save_async])
def test_a_later_save_neither_overtakes_nor_exceeds_the_bound(root, gate, save):
    futures = [checkpoint.save_async(root, state(n), progress=gate.hold) for n in (1, 2)]
    third = threading.Thread(target=lambda: futures.append(save(f"{root}/.", state(3))))
    third.start()
    third.join(0.1)
    assert third.is_alive()
    gate.set()
    third.join()
    for future in filter(None, futures):
        future.result()
    assert_same(checkpoint.load(root), state(3))


@pytest.mark.parametrize("stuck", range(1, queue.MAX_IN_FLIGHT + 1))
def test_a_save_never_waits_behind_another_filesystem(gs_root, file_root, gate, stuck):
    slow = [checkpoint.save_async(gs_root, state(n), progress=gate.hold) for n in range(stuck)]
    live = state(7)
    future = checkpoint.save_async(file_root, live)
    live["w"][...] = 0
    future.result(timeout=20)
    assert not any(each.done() for each in slow)
    assert_same(checkpoint.load(file_root), state(7))
    gate.set()
    slow[-1].result()
    assert_same(checkpoint.load(gs_root), state(stuck - 1))


def test_all_filesystems_share_the_bound_on_copies(gs_root, memory_root, file_root, gate, stages):
    held = [checkpoint.save_async(r, state(1), progress=gate.hold) for r in (gs_root, memory_root)]
    assert checkpoint.save_async(file_root, {"larger": np.ones(1 << 20)}).done()
    assert len(stages) == 2
    gate.set()
    wait(held)


def test_a_remote_save_waits_for_a_local_ones_stage_and_not_for_its_own_upload(
    file_root, gs_root, gate
):
    upload = threading.Event()
    for n in 1, 2:
        checkpoint.save_async(file_root, state(n), progress=gate.hold)
    threading.Timer(0.1, gate.set).start()
    future = checkpoint.save_async(gs_root, state(3), progress=lambda *_: upload.wait(2))
    assert not future.done()
    upload.set()
    future.result()


def test_threads_that_call_at_once_all_save_in_the_background(file_root, monkeypatch):
    fill, savers = staging.Stage.fill, set()
    monkeypatch.setattr(staging.Stage, "fill", lambda *args: (time.sleep(0.05), fill(*args)))

    def save(n):
        return checkpoint.save_async(
            file_root, {"n": n}, progress=lambda *_: savers.add(threading.current_thread().name)
        )

    wait(map_in_threads(save, range(4), 4))
    assert savers == {"modfs-save"}


def test_a_failure_that_is_kept_does_not_keep_the_copy(file_root, stages):
    def fail(done, total):
        if done:
            raise PermissionDenied("no")

    future = checkpoint.save_async(file_root, state(1), progress=fail)
    assert isinstance(future.exception(), PermissionDenied)
    checkpoint.release_staging()
    assert is_freed(stages[0])


@pytest.mark.parametrize("prefix", ["fsspec+file://", "file://localhost", "local://"])
def test_two_schemes_for_one_store_share_a_lane(file_root, gate, prefix):
    first = checkpoint.save_async(file_root, state(1), progress=gate.hold)
    second = checkpoint.save_async(prefix + file_root, state(2))
    assert not wait([second], timeout=0.3).done
    gate.set()
    first.result(), second.result()
    assert_same(checkpoint.load(file_root), state(2))


def test_released_memory_is_freed_once_no_save_uses_it(file_root, gate, stages):
    future = checkpoint.save_async(file_root, state(1), progress=gate.hold)
    checkpoint.release_staging()
    assert stages[0]() is not None
    gate.set()
    future.result()
    assert_same(checkpoint.load(file_root), state(1))
    assert is_freed(stages[0])


def test_closing_a_manager_releases_the_memory_that_it_used(file_root, stages):
    with checkpoint.Manager(file_root) as manager:
        manager.save_async(1, state(1)).result()
        checkpoint.Manager(file_root).close()
        assert not is_freed(stages[0])
    assert is_freed(stages[0])


def test_a_failure_is_raised_by_the_future_and_stops_no_later_save(root, caplog):
    checkpoint.save(root, state(1))
    with faults.inject(root, faults.Fail(at=1, error=PermissionDenied)):
        assert isinstance(checkpoint.save_async(root, state(2)).exception(), PermissionDenied)
    assert f"save to {root} failed" in caplog.text
    assert_same(checkpoint.load(root), state(1))
    checkpoint.save_async(root, state(3)).result()
    assert_same(checkpoint.load(root), state(3))


def test_a_refused_state_raises_at_once_and_gives_its_stage_back(file_root):
    huge = np.broadcast_to(np.zeros(1, np.uint8), 1 << 60)
    for _ in range(queue.MAX_IN_FLIGHT + 1):
        with pytest.raises(InvalidArgument, match="object"):
            checkpoint.save_async(file_root, {"x": object()})
        with pytest.raises(ResourceExhausted, match="no memory"):
            checkpoint.save_async(file_root, {"x": huge})
    assert modfs.listdir(file_root) == []


def test_a_callback_may_save(file_root, gate):
    saved = threading.Event()
    future = checkpoint.save_async(file_root, state(1), progress=gate.hold)
    future.add_done_callback(lambda _: (checkpoint.save(file_root, state(2)), saved.set()))
    gate.set()
    assert saved.wait(30)
    assert_same(checkpoint.load(file_root), state(2))


def test_without_threads_the_call_does_the_save(file_root, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert checkpoint.save_async(file_root, state(1)).done()
    assert_same(checkpoint.load(file_root), state(1))


AT_EXIT = """
import atexit, sys, time
import numpy as np
from modfs import checkpoint

root = sys.argv[1]
state = {"w": np.arange(1 << 19)}
slowly = lambda *_: time.sleep(0.02)
atexit.register(checkpoint.save_async, f"{root}/async", state, progress=slowly)
atexit.register(checkpoint.save, f"{root}/sync", state)
checkpoint.Manager(root).save_async(1, state, progress=slowly)
checkpoint.save_async(f"{root}/last", state, progress=slowly)
checkpoint.save_async(f"{root}/last", {}, overwrite=False)
"""


@pytest.mark.parametrize("root", ["file", "gs"], indirect=True)
def test_exiting_finishes_each_save_or_reports_its_failure(root):
    command = [sys.executable, "-c", AT_EXIT, root]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    (line,) = result.stderr.splitlines()
    assert f"save to {root}/last failed" in line
    assert "AlreadyExists" in line
    for name in "async", "sync", "step-1", "last":
        assert_same(checkpoint.load(f"{root}/{name}"), {"w": np.arange(1 << 19)})


FORK = """
import multiprocessing, sys, threading
import numpy as np
from modfs import checkpoint

root, gate = sys.argv[1], threading.Event()
manager = checkpoint.Manager(root, watch_sigterm=True)
for step in 1, 2:
    manager.save_async(step, np.full(50_000, step), progress=lambda *_: gate.wait())

def child():
    manager.close()
    checkpoint.save_async(f"{root}/child", np.full(50_000, 3))

def sleeper():
    ready.set()
    gate.wait(30)

context = multiprocessing.get_context("fork")
ready = context.Event()
processes = [context.Process(target=target) for target in (child, sleeper)]
for process in processes:
    process.start()
ready.wait()
processes[1].terminate()
for process in processes:
    process.join()
    print(process.exitcode)
gate.set()
"""


@pytest.mark.parametrize("root", ["file", "gs"], indirect=True)
def test_a_forked_child_inherits_neither_saves_nor_the_sigterm_watch(root, run_python):
    assert run_python(FORK, root).split() == ["0", "-15"]
    for n, name in enumerate(["step-1", "step-2", "child"], 1):
        assert_same(checkpoint.load(f"{root}/{name}"), np.full(50_000, n))


IMPORTS = """
import sys, threading
import numpy as np
from modfs import checkpoint

class Spy:
    def find_spec(self, name, path, target=None):
        if threading.current_thread() is not threading.main_thread():
            print(name)

sys.meta_path.insert(0, Spy())
with checkpoint.Manager(sys.argv[1]) as manager:
    manager.save_async(1, np.ones(2 << 20))
"""


def test_the_background_imports_nothing_whose_lock_a_fork_could_inherit(root, run_python):
    assert run_python(IMPORTS, root) == ""


@pytest.mark.parametrize("device", ["cpu", "cuda", "cpu as an accelerator"])
def test_torch_tensors_are_staged(file_root, device, monkeypatch):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if device == "cpu as an accelerator":
        device, kind = "cpu", kind_named("torch")
        monkeypatch.setattr(kind, "on_accelerator", lambda array: True)
        monkeypatch.setattr(kind, "pinned_memory", lambda size: np.empty(size, np.uint8))
        monkeypatch.setattr(kind, "to_numpy", lambda array: pytest.fail("not downloaded"))
    live = {
        "half": torch.randn(300, 400, device=device).bfloat16().T,
        "conjugate": torch.randn(5, dtype=torch.complex64, device=device).conj(),
        "parameter": torch.nn.Parameter(torch.randn(300, 400, device=device)),
        "step": torch.tensor(3),
    }
    expected = {key: value.detach().cpu().clone() for key, value in live.items()}
    future = checkpoint.save_async(file_root, live)
    for value in live.values():
        value.detach().zero_()
    future.result()
    torch.testing.assert_close(checkpoint.load(file_root), expected, rtol=0, atol=0)
