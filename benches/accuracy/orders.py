"""The orders that the real sampler serves while a store on loopback holds chosen samples back.

A sample in the store is only its own index: the training takes its pixels from memory. Samples that
may be late lie in gzip shards, each of which is one read, so thousands can be late at once without
as many connections.
"""

import gzip
import json
import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from typing import Any

import tailcut
from tailcut.torch import Sampler
from torch.utils.data import Subset

SAMPLES, BATCH = 60_000, 128
# Where the shards begin. The last one is plain and never late.
CUTS = (0, 6, 60, 600, 6000, 6060, 6600, 9000)
# The list of late samples is as long as the window, and must hold a tenth of the data.
WINDOW, DEADLINE = 8192, "3s"
# If the only reads were late ones, the store would count as slow for everyone and nothing would be
# replaced. So this many samples from the end of each order are not cached, and come promptly.
PROMPT = 64
ROOM = "256MiB"


@dataclass(frozen=True)
class Epoch:
    """What was served, and the ledger's counts."""

    order: list[int]
    swapped: int = 0
    replaced: int = 0


class Store(ThreadingHTTPServer):
    """Serves the shards, but answers no read of the samples that it holds."""

    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.shards: dict[str, tuple[int, bytes]] = {}
        for first, end in pairwise((*CUTS, SAMPLES)):
            lines = "".join(f"{index}\n" for index in range(first, end)).encode()
            if end == SAMPLES:
                self.shards[f"{first:05}.jsonl"] = first, lines
            else:
                self.shards[f"{first:05}.jsonl.gz"] = first, gzip.compress(lines)
        self.held, self.released = range(0), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def hold(self, late: range) -> None:
        """Hangs up on the reads that were held so far."""
        earlier, self.released, self.held = self.released, threading.Event(), late
        earlier.set()


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Store

    def handle(self) -> None:
        # The reads that an epoch gave up on have hung up.
        with suppress(ConnectionError):
            super().handle()

    def do_HEAD(self) -> None:
        self.wfile.write(self.answer()[0])

    def do_GET(self) -> None:
        if self.server.shards[self.path[1:]][0] in self.server.held:
            self.server.released.wait()
            self.close_connection = True
        else:
            self.wfile.write(b"".join(self.answer()))

    def answer(self) -> tuple[bytes, bytes]:
        body, head = self.server.shards[self.path[1:]][1], "200 OK"
        if wanted := self.headers["Range"]:
            first, last = wanted.removeprefix("bytes=").split("-")
            part = range(len(body))[int(first) : int(last or len(body)) + 1]
            head = f"206 Partial Content\r\nContent-Range: bytes {part[0]}-{part[-1]}/{len(body)}"
            body = body[part.start : part.stop]
        head = f'HTTP/1.1 {head}\r\nETag: "1"\r\nContent-Length: {len(body)}\r\n\r\n'
        return head.encode(), body


class Orders:
    """One seed's strict orders, and for each set of late samples a cache that lacks them."""

    def __init__(self, folder: Path, seed: int, epochs: int) -> None:
        self.folder, self.seed, self.store = folder, seed, Store()
        self.manifest = folder / "shards.manifest"
        url = f"http://127.0.0.1:{self.store.server_port}/"
        data = tailcut.Dataset(url, folder / "whole", ROOM, format="jsonl", keys=self.store.shards)
        data.save_manifest(self.manifest)
        sampler = Sampler(data, seed=seed, on_late="wait")
        self.strict = [Epoch(serve(sampler, number)) for number in range(epochs)]
        prompt = {
            index
            for epoch in self.strict
            for index in [index for index in epoch.order if index >= CUTS[-1]][-PROMPT:]
        }
        self.base = folder / "base"
        gaps = pairwise([CUTS[-1] - 1, *sorted(prompt), SAMPLES])
        self.warm(self.base, [range(before + 1, after) for before, after in gaps])
        self.caches: dict[range, Path] = {}
        self.latest: list[Epoch] = []
        self.used = [(tailcut.Cache(folder / "whole").status()["owner"], folder / "whole")]

    def disturbed(self, late: range, settings: dict[str, Any]) -> list[Epoch]:
        """The epochs of a run in which the samples `late` never arrive."""
        if late not in self.caches:
            self.caches[late] = self.copy(self.base)
            self.warm(self.caches[late], [range(late.start), range(late.stop, CUTS[-1])])
        settings = {"seed": self.seed, **settings}
        self.latest = [self.epoch(late, number, settings) for number in range(len(self.strict))]
        return self.latest

    def epoch(self, late: range, number: int, settings: dict[str, Any]) -> Epoch:
        # A new copy each time, since an epoch caches what it reads.
        cache = self.copy(self.caches[late])
        ledger = cache.with_suffix(".ledger")
        data = tailcut.Dataset(self.manifest, cache, ROOM, timeout="1h")
        sampler = Sampler(
            data, batch_size=BATCH, window=WINDOW, deadline=DEADLINE, ledger=ledger, **settings
        )
        self.store.hold(late)
        order = serve(sampler, number)
        self.used.append((tailcut.Cache(cache).status()["owner"], cache))
        del sampler, data
        self.store.hold(range(0))
        self.tidy(keep=8)
        events = [json.loads(line) for line in ledger.read_text().splitlines()]
        replaced = [event["index"] for event in events if event["event"] == "replace"]
        assert len(order) == SAMPLES and set(replaced) == set(range(SAMPLES)) - set(order)
        swapped = sum(event["event"] == "swap" for event in events)
        # Or a row would be named for something that did not happen.
        assert len(replaced) == (0 if settings.get("on_late") == "swap" else len(late))
        assert replaced or swapped
        return Epoch(order, swapped, len(replaced))

    def in_place(self, late: range) -> list[Epoch]:
        """A control that no sampler serves: the last run's stand-ins in their own places."""
        moved = []
        for strict, epoch in zip(self.strict, self.latest, strict=True):
            stand_ins = (Counter(epoch.order) - Counter(strict.order)).elements()
            order = [next(stand_ins) if index in late else index for index in strict.order]
            moved.append(Epoch(order, 0, epoch.replaced))
        return moved

    def close(self) -> None:
        self.tidy(keep=0)
        self.store.shutdown()
        self.store.server_close()

    def tidy(self, keep: int) -> None:
        """Removes the caches that were used, but for the latest, whose owners still linger."""
        while len(self.used) > keep:
            owner, cache = self.used.pop(0)
            outlast(owner)
            shutil.rmtree(cache)

    def copy(self, cache: Path) -> Path:
        return shutil.copytree(cache, Path(tempfile.mkdtemp(dir=self.folder)), dirs_exist_ok=True)

    def warm(self, cache: Path, stretches: Iterable[range]) -> None:
        """Returns when the cache's owner has left, so that the folder can be copied."""
        data: Any = tailcut.Dataset(self.manifest, cache, ROOM)
        # One at a time, or neighbours would share a read that brings what lies between them.
        for stretch in filter(None, stretches):
            assert Sampler(Subset(data, stretch)).warm()["resident"] == len(stretch)
        owner = tailcut.Cache(cache).status()["owner"]
        del data
        outlast(owner)


def outlast(owner: int) -> None:
    """Waits for a cache's owner, a child of this process that leaves when nobody uses it."""
    with suppress(ChildProcessError):
        os.waitpid(owner, 0)


def serve(sampler: Sampler, epoch: int) -> list[int]:
    sampler.set_epoch(epoch)
    return list(sampler)
