"""Measures checkpoints against their goals, and prints a Markdown table.

    python benches/checkpoint.py [--size 1GiB] [--runs 3] [--folder DIR] [--cap 90MB]

It needs PyTorch, s3torchconnector, obstore and an installed release wheel, and starts MinIO on
loopback: `minio`, or the program that TAILCUT_TEST_MINIO names.

The state is made of tensors of 16 MiB. Each case runs in its own process after a `sync`, and the
order is reversed from one run to the next. Each peer gets the best of its settings, for each
case separately. "Blocked" is the `with` block of a save, an upload runs from staged to committed
with nothing sent before, a download is a verified `fetch` into an empty cache, and extra memory
is the rise of the peak resident set.
"""

import argparse
import gc
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import obstore
import tailcut
import torch
from capped import capped
from obstore.store import S3Store
from s3torchconnector import S3ClientConfig, S3ReaderConstructor
from s3torchconnector._s3client import S3Client
from tailcut._native import parse_size

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python/tests"))
from processes import Child
from proxy import empty_minio, proxy_to
from store import is_setting, variables

MIB = 1 << 20
TENSOR = 16 * MIB
# s3torchconnector's part size, its target in Gbit/s, and its reader. The first is its default.
SETTINGS = [(8 * MIB, 10, "sequential"), (8 * MIB, 100, "range"), (32 * MIB, 100, "range")]
# obstore's part size, and how many it has in flight.
OBSTORE = [(8 * MIB, 12), (8 * MIB, 32), (32 * MIB, 12)]
MEMORY_GOAL = 256 * MIB

Figures = dict[str, float]


@dataclass(frozen=True)
class Bench:
    folder: Path
    endpoint: str
    state: dict[str, torch.Tensor]

    @property
    def file(self) -> Path:
        return self.folder / f"local-{len(self.state)}.pt"

    @property
    def store(self) -> str:
        return f"s3://bucket/tailcut-{len(self.state)}"

    @contextmanager
    def checkpoints(self, **options: Any) -> Iterator[tailcut.Checkpoints]:
        """With an empty cache, which has room however full its disk is."""
        options.setdefault("cache_size", 4 * sum(it.nbytes for it in self.state.values()))
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as cache:
            checkpoints = tailcut.Checkpoints(self.store, cache, **options)
            yield checkpoints
            checkpoints.release()
            with suppress(TimeoutError):
                checkpoints.close(timeout=0)

    def connector(self, setting: tuple[int, int, str]) -> S3Client:
        config = S3ClientConfig(setting[1], setting[0], force_path_style=True)
        return S3Client("us-east-1", endpoint=self.endpoint, s3client_config=config)

    def obstore(self) -> S3Store:
        options: Any = {"allow_http": True, "timeout": "10min"}
        return S3Store("bucket", client_options=options, unsigned_payload=True)


def resident(field: str) -> int:
    [kib] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) << 10


@contextmanager
def measuring(figures: Figures, name: str) -> Iterator[None]:
    """Enters the block's seconds, and how far the process's peak memory rose in it."""
    Path("/proc/self/clear_refs").write_text("5")
    before, began = resident("VmRSS"), time.perf_counter()
    yield
    figures[name] = time.perf_counter() - began
    figures[f"{name} memory"] = resident("VmHWM") - before


def save(bench: Bench, checkpoints: tailcut.Checkpoints, attempt: str | None = None) -> None:
    draft = checkpoints.save(uuid.uuid4().hex, attempt=attempt)
    with draft as checkpoint, checkpoint.open("model.pt") as file:
        torch.save(bench.state, file)


def local_save(bench: Bench, figures: Figures) -> None:
    path = bench.folder / "new.pt"
    with measuring(figures, "local save"):
        torch.save(bench.state, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    path.replace(bench.file)


def save_and_commit(bench: Bench, figures: Figures) -> None:
    with bench.checkpoints() as checkpoints:
        with measuring(figures, "commit"):
            began = time.perf_counter()
            save(bench, checkpoints)
            figures["blocked"] = time.perf_counter() - began
            checkpoints.wait()
        tidy(checkpoints)


def upload(bench: Bench, figures: Figures) -> None:
    with bench.checkpoints() as checkpoints:
        # Under an attempt that is given, nothing is sent before it is staged.
        save(bench, checkpoints, attempt="given")
        with measuring(figures, "upload"):
            checkpoints.wait()
        tidy(checkpoints)


def tidy(checkpoints: tailcut.Checkpoints) -> None:
    for older in checkpoints.list()[:-1]:
        checkpoints.delete(older.name)


def save_while_stalled(bench: Bench, figures: Figures) -> None:
    with proxy_to(bench.endpoint) as proxy:
        proxy.hold()
        stalled = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}
        with bench.checkpoints(storage_options=stalled) as checkpoints:
            with measuring(figures, "stalled"):
                save(bench, checkpoints)
            proxy.refusing = True


def save_straight(bench: Bench, figures: Figures) -> None:
    with bench.checkpoints(cache_size=0) as checkpoints, measuring(figures, "straight"):
        save(bench, checkpoints)


def download_and_load(bench: Bench, figures: Figures) -> None:
    with bench.checkpoints() as checkpoints:
        with measuring(figures, "download"):
            folder = checkpoints.fetch()
        with measuring(figures, "first load"):
            loaded = torch.load(folder / "model.pt")
        assert all(loaded[name].equal(tensor) for name, tensor in bench.state.items())
        figures["cold load"] = figures["download"] + figures["first load"]
        del loaded
        checkpoints.release()

        def warm() -> Any:
            return torch.load(checkpoints.fetch() / "model.pt")

        loads = [("warm load", warm), ("local load", partial(torch.load, bench.file))]
        # Both once unmeasured, and then in both orders.
        for counts, (name, load) in zip([0, 0, 1, 1, 1, 1], loads * 2 + loads[::-1], strict=True):
            began = time.perf_counter()
            load()
            figures[name] = figures.get(name, 0) + counts * (time.perf_counter() - began) / 2


def peer_upload(setting: Any, bench: Bench, figures: Figures) -> None:
    client = bench.connector(setting)
    with (
        bench.file.open("rb") as file,
        measuring(figures, "peer upload"),
        client.put_object("bucket", "peer.pt") as writer,
    ):
        shutil.copyfileobj(file, writer, setting[0])


def peer_save(setting: Any, bench: Bench, figures: Figures) -> None:
    client = bench.connector(setting)
    with measuring(figures, "peer commit"), client.put_object("bucket", "saved.pt") as writer:
        torch.save(bench.state, writer)


def peer_download(setting: Any, bench: Bench, figures: Figures) -> None:
    client, path = bench.connector(setting), bench.folder / "peer.pt"
    ranges = setting[2] == "range"
    kind = S3ReaderConstructor.range_based(0) if ranges else S3ReaderConstructor.sequential()
    # The range reader asks only for as much as it is given room for.
    room = memoryview(bytearray(16 * setting[0] if ranges else setting[0]))
    with measuring(figures, "peer download"), path.open("wb") as file:
        reader = client.get_object("bucket", "peer.pt", reader_constructor=kind)
        while count := reader.readinto(room):
            file.write(room[:count])
    assert path.stat().st_size == bench.file.stat().st_size
    path.unlink()


def peer_load(setting: Any, bench: Bench, figures: Figures) -> None:
    client = bench.connector(setting)
    with measuring(figures, "peer load"):
        torch.load(client.get_object("bucket", "peer.pt"))


def obstore_upload(setting: Any, bench: Bench, figures: Figures) -> None:
    store = bench.obstore()
    with measuring(figures, "obstore upload"):
        store.put("peer.pt", bench.file, chunk_size=setting[0], max_concurrency=setting[1])


def obstore_save(setting: Any, bench: Bench, figures: Figures) -> None:
    store, (size, at_once) = bench.obstore(), setting
    with (
        measuring(figures, "obstore commit"),
        obstore.open_writer(store, "saved.pt", buffer_size=size, max_concurrency=at_once) as writer,
    ):
        torch.save(bench.state, writer)


def obstore_download(setting: Any, bench: Bench, figures: Figures) -> None:
    store, path, size = bench.obstore(), bench.folder / "peer.pt", bench.file.stat().st_size

    def copy(start: int) -> None:
        part = store.get_range("peer.pt", start=start, end=min(size, start + setting[0]))
        os.pwrite(file.fileno(), part, start)

    with (
        measuring(figures, "obstore download"),
        path.open("wb") as file,
        ThreadPoolExecutor(setting[1]) as pool,
    ):
        list(pool.map(copy, range(0, size, setting[0])))
    path.unlink()


def fill_page_cache(folder: Path) -> None:
    """As on a node that has been training. A virtual machine may give free memory back to its host,
    and then takes several times as long to fill it, or not, by how long it has been free."""
    [kib] = re.findall(r"MemFree:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    with (folder / "holes").open("ab+", buffering=0) as file:
        start, room = file.seek(0, os.SEEK_END), bytearray(MIB)
        file.truncate(start + (int(kib) << 10))
        file.seek(start)
        while file.readinto(room):
            pass


def run(case: Callable[[Bench, Figures], None], bench: Bench) -> Figures:
    """In a process of its own, with nothing left to write back from the case before."""

    def measure() -> Figures:
        figures: Figures = {}
        case(bench, figures)
        return figures

    os.sync()
    fill_page_cache(bench.folder)
    return Child(measure).result()


def at_its_best(case: Callable[..., None], settings: list[Any], bench: Bench) -> Any:
    def seconds(setting: Any) -> float:
        return next(iter(run(partial(case, setting), bench).values()))

    best = min(settings, key=seconds)
    print(f"{case.__name__}: {best}", file=sys.stderr)
    return partial(case, best)


def medians(cases: list[Any], bench: Bench, runs: int) -> Figures:
    measured = defaultdict(list)
    for turn in range(runs):
        for case in cases[:: -1 if turn % 2 else 1]:
            for name, figure in run(case, bench).items():
                measured[name].append(figure)
    return {name: statistics.median(figures) for name, figures in measured.items()}


def rows(bench: Bench, runs: int) -> Iterator[tuple[str, str, str, str, bool | None]]:
    small = Bench(bench.folder, bench.endpoint, dict(list(bench.state.items())[::4]))
    few = medians([local_save, save_and_commit, save_straight, download_and_load], small, 1)
    run(local_save, bench)
    cases = [local_save, save_while_stalled, save_and_commit, upload, download_and_load]
    cases += [at_its_best(it, SETTINGS, bench) for it in (peer_upload, peer_save, peer_download)]
    cases.append(partial(peer_load, *cases[-1].args))
    others = obstore_upload, obstore_save, obstore_download
    cases += [at_its_best(it, OBSTORE, bench) for it in others]
    got = medians(cases, bench, runs) | run(save_straight, bench)
    for what, ours, theirs, goal in [
        ("blocked, against `torch.save` and fsync", "blocked", "local save", 1.04),
        ("the same while the store takes no writes", "stalled", "local save", 1.04),
        ("from `torch.save` to the commit, against s3torchconnector", "commit", "peer commit", 1),
        ("the same, against obstore", "commit", "obstore commit", 1),
        ("upload, against s3torchconnector", "upload", "peer upload", 0.86),
        ("the same, against obstore", "upload", "obstore upload", 1),
        ("cold download to a file, against s3torchconnector", "download", "peer download", 0.73),
        ("the same, against obstore", "download", "obstore download", 1),
        ("cold `torch.load`, against s3torchconnector", "cold load", "peer load", None),
        ("warm `torch.load`, against a local file", "warm load", "local load", 1.1),
    ]:
        ratio = got[ours] / got[theirs]
        times = f"{got[ours]:.2f} s against {got[theirs]:.2f} s"
        yield what, times, f"{ratio:.2f}", f"{goal:.2f}" if goal else "", goal and ratio <= goal
    sizes = " and ".join(f"{it.file.stat().st_size / MIB:.0f}" for it in (small, bench))
    for what, name in [
        ("a save and its upload", "commit"),
        ("a save straight to the store", "straight"),
        ("a download", "download"),
    ]:
        peaks = few[f"{name} memory"], got[f"{name} memory"]
        measured = f"{peaks[0] / MIB:.0f} and {peaks[1] / MIB:.0f} MiB"
        goal = f"under {MEMORY_GOAL // MIB} MiB"
        yield (
            f"extra memory of {what}, at {sizes} MiB",
            measured,
            "",
            goal,
            max(peaks) < MEMORY_GOAL,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures checkpoints against their goals.")
    parser.add_argument("--size", type=parse_size, default="1GiB", help="of the checkpoint")
    parser.add_argument("--runs", type=int, default=3, help="behind each median")
    parser.add_argument("--folder", help="on the disk to measure, with ten times the size free")
    parser.add_argument("--cap", type=parse_size, help="what each connection carries in a second")
    arguments = parser.parse_args()
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    # A pool of threads does not survive a fork.
    torch.set_num_threads(1)
    count = max(arguments.size // TENSOR, 4)
    state = {f"layer-{n}": torch.rand(arguments.size // count // 4) for n in range(count)}
    gc.freeze()
    folder = Path(tempfile.mkdtemp(prefix="tailcut-bench-", dir=arguments.folder))
    try:
        with (
            empty_minio(folder) as direct,
            capped(direct, arguments.cap) if arguments.cap else nullcontext(direct) as endpoint,
        ):
            os.environ.update(variables(endpoint))
            print("| what | measured | ratio | goal | |\n|---|---|---|---|---|", flush=True)
            for *cells, met in rows(Bench(folder, endpoint, state), arguments.runs):
                result = "" if met is None else "met" if met else "missed"
                print(f"| {' | '.join(cells)} | {result} |", flush=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
