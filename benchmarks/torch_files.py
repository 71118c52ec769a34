"""What PyTorch's files cost in a bucket: the bytes for one tensor, and the memory to convert."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import modfs
from benchmarks.harness import MIB, Bench
from benchmarks.memory import in_fresh_process, peak_memory
from modfs import checkpoint
from modfs_gcs.server import Server

BUCKET = "gs://bench"
LAYERS = 28
LARGEST = 128 * MIB
SHARE = 0.01
ROOM = 256 * MIB
SMALL = "model/layers.13.bias"


def run(bench: Bench) -> None:
    in_fresh_process(write_both, bench.scratch)
    for name, title in ("model.pt", "torch.save"), ("distributed", "Distributed checkpoint"):
        title, uri = f"{title} of 1 GiB", f"{BUCKET}/{name}"
        bench.heading(f"{title} (bytes that the server sent; growth of a fresh process's peak)")
        with uploaded(bench.scratch / name, uri) as server:
            size = sum(checkpoint.inspect(uri).shards.values())
            before = len(server.requests)
            (bias,) = checkpoint.load(uri, keys=SMALL, framework="numpy")["model"].values()
            if not (bias == 13).all():
                raise RuntimeError(f"{SMALL} did not load as it was saved")
            sent = sum(request.sent for request in server.requests[before:])
            finding = f"{sent:,} bytes, or {sent / size:.4%}, for one tensor; target under 1%"
            bench.judge(title, finding, sent < SHARE * size)
            for output in "converted", "converted.safetensors":
                extra = in_fresh_process(extra_to_convert, server.url, uri, bench.scratch / output)
                finding = (
                    f"{extra / MIB:.0f} MiB beyond the largest tensor to write {output}; "
                    f"target under {ROOM // MIB} MiB"
                )
                bench.judge(title, finding, extra < ROOM)
        shutil.rmtree(bench.scratch / "converted")


def write_both(directory: Path) -> int:
    import torch
    import torch.distributed.checkpoint as dcp

    model = {"embedding.weight": torch.ones(LARGEST // 4 // 2048, 2048)}
    for n in range(LAYERS):
        model[f"layers.{n}.weight"] = torch.full((4096, 2048), float(n))
        model[f"layers.{n}.bias"] = torch.full((4096,), float(n))
    state = {"model": model, "step": 7}
    torch.save(state, directory / "model.pt")
    writer = dcp.FileSystemWriter(directory / "distributed", thread_count=4)
    with warnings.catch_warnings(action="ignore"):  # That there is one process.
        dcp.save(state, storage_writer=writer)
    return 0


@contextmanager
def uploaded(path: Path, uri: str) -> Iterator[Server]:
    with Server(buckets=["bench"]) as server:
        modfs.configure(BUCKET, endpoint=server.url, anonymous=True)
        (modfs.copytree if path.is_dir() else modfs.copy)(path, uri)
        yield server


def extra_to_convert(url: str, uri: str, destination: Path) -> int:
    modfs.configure(BUCKET, endpoint=url, anonymous=True)
    before = peak_memory()
    checkpoint.convert(uri, destination, keys="model")
    return peak_memory() - before - LARGEST
