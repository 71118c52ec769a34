"""A fixed set of seeds. xdist deals out whole classes, so each quarter of them has one."""

from tests.simulator.chance import WITH_OPTIONS
from tests.simulator.report import report
from tests.simulator.shrinking import shrink
from tests.simulator.simulation import explore

RARE = {
    14_331: "the first save of a run loads for a moment, before gc takes its shards",
    1_005_839: "a step that was in the way has rotted since it was found sound",
    1_010_303: "a step that a reader has passed over as void is saved, and the one below is pruned",
    1_010_749: "gc takes the shards of a rewind just before it commits",
    1_012_308: "a shard is deleted while it is open",
    1_015_236: "gc dies while it collects an upload that was broken off",
    1_016_995: "a step that is in the way of a tiered save is pruned while it is verified",
}
"""Seeds that meet what fewer than one schedule in a thousand does."""
SEEDS = [*range(700), *range(WITH_OPTIONS, WITH_OPTIONS + 120), *RARE]


class Quarter:
    def test_no_schedule_breaks_an_invariant(self, disk):
        for seed in self.seeds:
            result = explore(seed, disk)
            assert not result.violation, report(shrink(result, disk))


class TestFirstQuarter(Quarter):
    seeds = SEEDS[0::4]


class TestSecondQuarter(Quarter):
    seeds = SEEDS[1::4]


class TestThirdQuarter(Quarter):
    seeds = SEEDS[2::4]


class TestFourthQuarter(Quarter):
    seeds = SEEDS[3::4]
