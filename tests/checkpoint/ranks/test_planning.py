import numpy as np
import pytest

from modfs import checkpoint
from modfs.checkpoint import Part, PerRank
from modfs.errors import DataLoss, InvalidArgument
from tests.checkpoint.ranks.threads import Rows
from tests.checkpoint.support import rewrite_index


def state_of(team, step, tensors=50):
    rows = {
        f"w{n}": Rows(np.full((1, 2), team.rank + n + step), team.rank, team.size)
        for n in range(tensors)
    }
    return {"step": step, "rows": rows, "same": np.arange(3) + step, "own": PerRank(np.ones(step))}


def traffic(group, root, make):
    """Save, and return what each rank sent to the leader, and what it was sent."""
    leader = group.links[0]
    leader.collected.clear()
    leader.dealt.clear()
    group.run(lambda team: checkpoint.save(root, make(team), group=team))
    return [
        [b"".join(each) for each in zip(*log, strict=True)]
        for log in (leader.collected, leader.dealt)
    ]


def test_what_a_rank_sends_and_gets_does_not_grow_with_the_ranks(threads, file_root):
    few, many = (traffic(threads(n), file_root, lambda team: state_of(team, 1)) for n in (3, 24))
    for small, large in zip(few, many, strict=True):
        assert max(map(len, large[1:])) < 1.2 * max(map(len, small[1:]))
    assert checkpoint.load(file_root)["rows"]["w7"][:, 0].tolist() == list(range(8, 32))


def test_an_unchanged_plan_is_not_sent_again_although_the_values_are_new(threads, file_root):
    group = threads(3)

    def make(step):
        return lambda team: state_of(team, 1) | {"step": step, "same": np.arange(3) + step}

    _, first = traffic(group, file_root, make(1))
    sent, second = traffic(group, file_root, make(2))
    assert b"w49@2,0" in first[2]
    assert not any(b"w49" in text or b"float64" in text for text in sent + second)
    state = checkpoint.load(file_root)
    assert (state["step"], state["same"].tolist()) == (2, [2, 3, 4])


def test_a_kept_plan_gives_way_to_any_change_on_any_rank(threads, file_root):
    a, b = np.ones(2), np.zeros(2)
    cases = [
        (lambda r: {"x": a, "y": b}, {"x": a, "y": b}),
        (lambda r: {"y": a, "x": b}, {"y": a, "x": b}),
        (lambda r: {"y": a, "x": a}, {"y": a, "x": a}),
        (lambda r: {"y": np.ones(3), "x": a}, {"y": np.ones(3), "x": a}),
        (lambda r: Part({"xy"[r]: [a, b][r]}), {"x": a, "y": b}),
        (lambda r: Part({"yx"[r]: [a, b][r]}), {"y": a, "x": b}),
        (lambda r: Part({"x": a}), {"x": a}),
        (lambda r: [PerRank(a)], [[a, a]]),
        (lambda r: [PerRank(np.ones(2 + r))], [[a, np.ones(3)]]),
        (lambda r: [Rows(np.full((1, 1), r), r, 2)], [[[0], [1]]]),
        (lambda r: [Rows(np.full((1, 1), r), 1 - r, 2)], [[[1], [0]]]),
    ]
    group = threads(2)
    for make, expected in cases + cases[::-1]:
        group.run(lambda team: checkpoint.save(file_root, make(team.rank), group=team))  # noqa: B023
        np.testing.assert_equal(checkpoint.load(file_root), expected)


def test_a_kept_plan_still_compares_replicas_and_a_refused_one_is_not_kept(threads, file_root):
    def work(team):
        def save(state):
            checkpoint.save(file_root, state, group=team)

        save({"w": np.zeros(2)})
        with pytest.raises(InvalidArgument, match="'w' differs between ranks 0 and 1"):
            save({"w": np.zeros(2) + team.rank})
        for _ in range(2):
            with pytest.raises(InvalidArgument, match="do not cover"):
                save({"w": Rows(np.ones((1, 1)), team.rank, 3)})
        save({"w": np.ones(2)})

    threads(2).run(work)
    assert checkpoint.load(file_root)["w"].tolist() == [1, 1]


def test_a_tensor_keeps_a_name_that_is_also_the_key_of_anothers_piece(threads, file_root):
    def work(team):
        state = {"w": Rows(np.full((1, 1), team.rank), team.rank, 2), "w@0,0": np.ones(1)}
        checkpoint.save(file_root, state, group=team)

    threads(2).run(work)
    assert list(checkpoint.inspect(file_root).tensors) == ["w", "w@0,0"]
    np.testing.assert_equal(checkpoint.load(file_root), {"w": [[0], [1]], "w@0,0": [1]})


def test_a_cut_that_covers_one_tensor_does_not_pass_for_a_larger_one(threads, file_root):
    def work(team):
        state = {f"w{rows}": Rows(np.ones((1, 1)), team.rank, rows) for rows in (2, 3)}
        with pytest.raises(InvalidArgument, match="'w3' do not cover"):
            checkpoint.save(file_root, state, group=team)

    threads(2).run(work)


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        ([True, 0], "not a shape"),
        ([1.0, 0], "not a shape"),
        ([0, 0], "'b' do not cover"),
        ([1], "'b' do not cover"),
        ("", "not a box"),
    ],
)
def test_a_bad_box_is_refused_beside_a_tensor_that_is_cut_alike(threads, file_root, offsets, cause):
    def work(team):
        state = {name: Rows(np.ones((1, 1)), team.rank, 2) for name in "ab"}
        checkpoint.save(file_root, state, group=team)

    def spoil(document):
        document["modfs"]["shards"][1]["pieces"][1][1] = offsets

    threads(2).run(work)
    rewrite_index(file_root, spoil)
    with pytest.raises(DataLoss, match=cause):
        checkpoint.inspect(file_root)
