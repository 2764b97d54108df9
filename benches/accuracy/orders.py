"""The orders that the real sampler serves while a store on loopback holds chosen samples back.

A sample in the store is only its own index: the training takes its pixels from memory. Samples lie
in gzip shards, each of which is one read, so thousands can be late at once without as many
connections. Where the sampler can put a late sample off no longer it yields it, for a worker to
wait for. So no read has to end for the order to be known.
"""

import gzip
import json
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from typing import Any

import tailcut
from tailcut.torch import Sampler

SAMPLES, BATCH = 60_000, 128
# These have a shard each and always come promptly. If most reads were late ones, the store would
# count as slow for everyone, and nothing would be replaced.
PROMPT = range(6000, 12_000)
# Where the shards begin.
CUTS = (0, 600, 3000, 3600, *PROMPT, PROMPT.stop)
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
    """Serves epochs from the store, each into a new cache."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.store = folder, Store()
        self.manifest = folder / "shards.manifest"
        url = f"http://127.0.0.1:{self.store.server_port}/"
        cache = folder / "index"
        data = tailcut.Dataset(url, cache, ROOM, format="jsonl", keys=self.store.shards)
        data.save_manifest(self.manifest)
        self.used = [(tailcut.Cache(cache).status()["owner"], cache)]

    def epoch(self, late: range, number: int, settings: dict[str, Any]) -> Epoch:
        """An epoch in which the reads of the samples `late` hang."""
        cache = Path(tempfile.mkdtemp(dir=self.folder))
        ledger = cache.with_suffix(".ledger")
        data = tailcut.Dataset(self.manifest, cache, ROOM)
        sampler = Sampler(data, ledger=ledger, **settings)
        sampler.set_epoch(number)
        self.store.hold(late)
        order = list(sampler)
        self.used.append((tailcut.Cache(cache).status()["owner"], cache))
        del sampler, data
        self.store.hold(range(0))
        self.tidy(keep=8)
        events = [json.loads(line) for line in ledger.read_text().splitlines()]
        replaced = [event["index"] for event in events if event["event"] == "replace"]
        assert len(order) == SAMPLES and set(replaced) >= set(range(SAMPLES)) - set(order)
        swapped = sum(event["event"] == "swap" for event in events)
        # Or a row would be named for something that did not happen.
        assert swapped + len(replaced) >= min(len(late), 256)
        assert "max_replace" not in settings or len(replaced) > len(late) / 2
        return Epoch(order, swapped, len(replaced))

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


def outlast(owner: int) -> None:
    """Waits for a cache's owner, a child of this process that leaves when nobody uses it."""
    with suppress(ChildProcessError):
        os.waitpid(owner, 0)
