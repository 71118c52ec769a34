"""Save a real model to disk and to gs://, load both back, and compare them bit for bit.

Then train a small classifier, kill it, and see it resume from gs:// as if nothing had happened.
Run it with `make demo`. It needs no cloud account: gs:// is a server that it starts on loopback.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import modfs
from modfs import checkpoint
from modfs_gcs.server import Server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHTS = "model.safetensors"
# Not the system's temporary directory, which is often in memory.
SCRATCH = Path(__file__).resolve().parent.parent / "build"

State = dict[str, np.ndarray[Any, Any]]

console = Console(highlight=False)


def main() -> None:
    with scratch_directory() as directory, local_bucket() as (bucket, url):
        save_and_load(get_weights(), {"disk": f"{directory}/model", "gs://": f"{bucket}/model"})
        kill_and_resume(bucket, url)


def kill_and_resume(bucket: str, url: str) -> None:
    """Train twice, once with a `kill -9` part-way, and fail unless both runs end the same."""
    say("\nTraining a classifier of handwritten digits, with checkpoints on gs://")
    *_, accuracy = train(f"{bucket}/unbroken", url)
    say(f"Unbroken run: {accuracy}")
    *_, last = train(f"{bucket}/killed", url, kill_after="saved step 500")
    say(f"Second run: kill -9 after it {last}")
    start, *_, accuracy = train(f"{bucket}/killed", url)
    say(f"Restarted, {start}: {accuracy}")

    def weights(run: str) -> State:
        latest = checkpoint.Manager(f"{bucket}/{run}").load_latest(framework="numpy")
        assert latest is not None
        return dict(latest[1]["weights"])

    if changed := differences(weights("unbroken"), weights("killed")):
        sys.exit(f"the resumed run ended with other weights: {', '.join(changed)}")
    console.print("Both runs ended with [green]identical[/] weights.")


def train(uri: str, url: str, kill_after: str | None = None) -> list[str]:
    """Run the training script in a process of its own, and return the lines that it printed."""
    command = [sys.executable, str(Path(__file__).with_name("digits.py")), uri]
    environment = os.environ | {"STORAGE_EMULATOR_HOST": url, "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("MODFS_GS_ENDPOINT", None)
    lines = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            lines.append(line.strip())
            if kill_after and line.startswith(kill_after):
                process.kill()
                return lines
    if process.returncode:
        sys.exit(f"training failed with status {process.returncode}")
    return lines


def save_and_load(state: State, places: dict[str, str]) -> None:
    """Take `state` through a checkpoint in each place, and fail unless it comes back unchanged."""
    size = sum(array.nbytes for array in state.values())
    say(f"{len(state)} tensors, {size / 1e6:.1f} MB\n")

    figures = [Column(name, justify="right") for name in ("Stored", "Save", "Load")]
    table = Table("Where", *figures, "Compared", box=box.SIMPLE_HEAD, show_edge=False)
    for place, uri in places.items():
        say(f"Saving to {uri} and loading it back")
        started = time.perf_counter()
        checkpoint.save(uri, state)
        saved = time.perf_counter()
        copy = checkpoint.load(uri)
        loaded = time.perf_counter()

        if changed := differences(state, copy):
            sys.exit(f"{uri} came back changed: {', '.join(changed)}")
        stored = sum(modfs.stat(f"{uri}/{name}").size for name in modfs.listdir(uri))
        table.add_row(
            place,
            f"{stored / 1e6:.1f} MB",
            speed(size, saved - started),
            speed(size, loaded - saved),
            "[green]bit for bit",
        )
    console.print("", table, "")
    say("Each save was atomic and durable, and each load checked every byte's checksum.")


def differences(expected: State, actual: State) -> list[str]:
    """Name the tensors that one state lacks, or that differ in dtype, shape or any bit."""

    def bits(state: State, name: str) -> object:
        array = state.get(name)
        return None if array is None else (array.dtype, array.shape, array.tobytes())

    return [name for name in expected | actual if bits(expected, name) != bits(actual, name)]


def get_weights() -> State:
    say(f"Fetching {MODEL}")
    try:
        path = download()
    except Exception as error:  # The hub's client passes on the errors of several libraries.
        reason = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else type(error).__name__
        say(f"Offline: the model cannot be downloaded ({reason}). Using generated weights.")
        return generated_weights()
    state: State = checkpoint.load(path)
    return state


def download() -> str:
    """Return the path of the model's weights, giving up soon if the hub does not answer."""
    if isinstance(cached := hub.try_to_load_from_cache(MODEL, WEIGHTS), str):
        return cached

    # The client's timeout covers neither name lookup nor its retries, so ask from a thread that
    # can be left behind.
    answer: Future[object] = Future()

    def ask() -> None:
        try:
            answer.set_result(hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, WEIGHTS)))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    answer.result(timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    return hub.hf_hub_download(MODEL, WEIGHTS)


def generated_weights() -> State:
    """Random matrices in the shapes of the real model's."""
    width = 384
    shapes = {"embeddings": (30522, width), "positions": (512, width)}
    for layer in range(6):
        for name in ("query", "key", "value", "output"):
            shapes[f"layer.{layer}.{name}"] = (width, width)
        shapes[f"layer.{layer}.up"] = (4 * width, width)
        shapes[f"layer.{layer}.down"] = (width, 4 * width)
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@contextmanager
def scratch_directory() -> Iterator[str]:
    SCRATCH.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="demo-", dir=SCRATCH) as directory:
        yield directory


@contextmanager
def local_bucket() -> Iterator[tuple[str, str]]:
    with Server(buckets=["demo"]) as server:
        modfs.configure("gs://demo", endpoint=server.url, anonymous=True)
        say(f"Serving gs://demo from a local server at {server.url}")
        yield "gs://demo", server.url


def speed(size: int, seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms, {size / seconds / 1e6:,.0f} MB/s"


def say(text: str) -> None:
    console.print(text, markup=False, soft_wrap=True)


if __name__ == "__main__":
    main()
