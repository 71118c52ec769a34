"""How long training waits for a save of gpt2 through a local tier, over a slow bucket."""

import os

from benchmarks.gcs_clients import BUCKET, Modfs, serve
from benchmarks.harness import Bench
from benchmarks.incremental import Job
from benchmarks.models import gpt2, size_of
from modfs.checkpoint import Manager


def run(bench: Bench) -> None:
    state = gpt2()
    with serve("--latency", "0.02", "--bandwidth", "100e6") as url:
        Modfs(url)
        tiered = Manager(f"gs://{BUCKET}/tiered", keep_last=2, local=bench.scratch / "local")
        managers = {
            "the disk alone": Manager(bench.scratch / "alone", keep_last=2),
            "modfs": tiered,
            "the bucket alone": Manager(f"gs://{BUCKET}/alone", keep_last=2),
        }
        jobs = {name: Job(manager, state) for name, manager in managers.items()}
        for job in jobs.values():  # With the round that warms up, each now has a step to delete.
            job()

        def train() -> None:
            tiered.wait()
            os.sync()

        bench.compare(
            "Save of gpt2 with local=, over gs:// at 20 ms and 100 MB/s",
            jobs,
            at_most={"the disk alone": 1.15},
            rounds=9,
            nbytes=size_of(state),
            set_up=train,
        )
        tiered.close()
