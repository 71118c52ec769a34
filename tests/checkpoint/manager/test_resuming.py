"""A resume finds the newest good step, whatever the writer is doing, and at a steady cost."""

import collections
import warnings
from unittest import mock

import pytest

import modfs
from modfs.checkpoint import Manager
from modfs.files.location import Location
from modfs_conformance import faults
from tests.checkpoint.manager.support import CLAIMS, Job, before, meanwhile, run, stalls, state
from tests.checkpoint.support import INDEX, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:skipping step")


@pytest.mark.parametrize("root", ["file", "memory"], indirect=True)
@pytest.mark.parametrize("options", [{"keep_last": 1}, {"keep_every": 100}], ids=str)
@pytest.mark.parametrize("into", [None, state(0)], ids=["load", "restore"])
def test_a_reader_whose_step_is_pruned_at_any_moment_gets_it_or_a_newer(root, options, into):
    def prepare(place):
        writer = Job(place, **options)
        for step in 0, 9:
            writer.save(step, state(step))

        def judge(outcome):
            assert_same(outcome, (outcome[0], state(outcome[0])))
            assert outcome[0] in (9, 10)

        return lambda: Job(place).load_latest(into), lambda: writer.save(10, state(10)), judge

    stalls(root, prepare)


@pytest.mark.parametrize("options", [{"keep_last": 1}, {"keep_every": 100}], ids=str)
def test_one_listing_that_misses_the_old_step_and_the_new_misleads_nobody(root, options):
    run(root, [0, 9], **options)
    list_dir, torn = Location.list_dir, []

    def tear(self):
        entries = list_dir(self)
        if self.uri == root and not torn:
            torn.append(True)
            return [entry for entry in entries if entry.name != "step-9"]
        return entries

    with mock.patch.object(Location, "list_dir", tear):
        assert Manager(root).load_latest()[0] == 9


def test_a_lenient_restore_looks_again_if_its_step_goes_before_the_target_changes(root):
    writer, indexes = Job(root, keep_last=1), iter(range(99))
    writer.save(1, state(1))

    def is_restores_read(_, call):  # The survey reads the index first, and then the verification.
        return call.method == "read_bytes" and call.path.endswith(INDEX) and next(indexes) == 2

    with meanwhile(root, is_restores_read, lambda: writer.save(2, state(2))) as met:
        assert_same(Job(root).load_latest(state(0), strict=False), (2, state(2)))
    assert met


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_stamped", [True, False])
def test_a_rewound_step_stays_void_though_the_rewind_died_and_a_save_over_it_failed(
    root, is_stamped
):
    run(root, [40, 50])
    with (
        meanwhile(root, before("commit", ".committed"), interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        Job(root).save(45, state(45), rewind=True)
    if not is_stamped:
        modfs.rmtree(f"{root}/{CLAIMS}")
    assert modfs.exists(f"{root}/step-50/{INDEX}")
    with pytest.raises(KeyboardInterrupt):
        Job(root).save(45, state(-45), progress=interrupt)
    assert_same(Job(root).load_latest(), (45, state(45)))
    Job(root).save(60, state(60))
    assert Job(root).steps() == [40, 45, 60]


@pytest.mark.parametrize(
    "name",
    [
        "500/_CHECKPOINT_METADATA",
        "checkpoint-500/config.json",
        "last.ckpt",
        "global_step9/a",
        INDEX,
    ],
)
def test_another_tools_run_is_named_before_none_is_returned(root, name):
    for each in name, "notes.txt", "logs/events":
        modfs.write_bytes(f"{root}/{each}", b"theirs", parents=True)
    with pytest.warns(RuntimeWarning, match=f"another tool's run: {name.partition('/')[0]}. A"):
        assert Manager(root).load_latest() is None
    modfs.rmtree(f"{root}/{name.partition('/')[0]}")
    with warnings.catch_warnings(action="error"):
        assert Manager(root).load_latest() is None


def cost(root, action):
    with faults.inject(root) as calls:
        action()
    return collections.Counter(call.method for call in calls)


@pytest.mark.parametrize(
    "options",
    [{}, {"keep_every": 2}, {"keep_last": 2}, {"keep_last": "all", "keep_best": 2}],
    ids=["all", "every", "few", "last"],
)
def test_neither_a_save_nor_a_resume_costs_more_for_more_steps(memory_root, options):
    costs = []
    for count in 20, 120:
        place = f"{memory_root}/{count}"
        writer = Job(place, **{k: count if v == "all" else v for k, v in options.items()})
        for step in range(count + 4):
            writer.save(step, step, metric=-step)
            modfs.write_bytes(f"{place}/step-{step}/eval/score", b"", parents=True)
        actions = [
            lambda: writer.save(1000, 0),  # noqa: B023
            writer.load_latest,
            Job(place).load_latest,
            Job(place).claim,
            Job(place).load_latest,
        ]
        costs.append([cost(place, action) for action in actions])
        del costs[-1][3]  # A manager's first survey looks at every step.
    assert costs[0] == costs[1]


def test_the_fence_adds_three_listings_to_a_save_and_one_small_file_to_a_job(gs_root, gcs_server):
    manager = Manager(gs_root)
    with faults.inject(gs_root) as calls:
        manager.save(1, 1)
    methods = collections.Counter(call.method for call in calls if CLAIMS in call.path)
    assert methods == {"list_dir": 4, "open_write": 1, "write": 1, "commit": 1, "read_bytes": 1}
    gcs_server.requests.clear()
    manager.save(2, 2)
    assert [r.method for r in gcs_server.requests if CLAIMS in r.target] == ["GET"] * 3
    assert len(gcs_server.requests) == 23
