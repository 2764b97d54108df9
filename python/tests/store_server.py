"""The server behind `store.Store`: enough of S3 to list and read, with faults and counts.

A request for `/_control/NAME` concerns the prefix of that name, or the folder if it is empty. POST
changes its fields, GET returns its counts, and DELETE returns them and begins again from nothing.
"""

import asyncio
import json
import os
import random
import resource
import socket
import stat
import sys
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from store import Read, content, key_of

try:
    # Where it is installed, as beside the peers, a request takes less of the clients' processors.
    from uvloop import run
except ImportError:
    from asyncio import run

PAGE, PIECES = 1000, 10
# Larger ranges of a file are sent by the kernel, each from a thread of its own.
SENDFILE_FROM, SENDERS = 256 << 10, ThreadPoolExecutor(1024)

Name = int | str
"""What faults and counts call an object: a computed one's index, or a file's key."""


class Entry(NamedTuple):
    key: str
    size: int
    etag: str


@dataclass
class Counts:
    listings: int = 0
    requests: Counter[Name] = field(default_factory=Counter)
    """For objects, as they arrive."""
    reads: list[Read] = field(default_factory=list)
    """The ranges that GETs asked for, as they are answered. A missing file's is empty."""
    bytes: int = 0
    """Of those whose client was still there."""


@dataclass
class Prefix:
    """Objects that share their faults and counts. Times are in seconds."""

    # Reads of these objects, and listings, get no answer until that is changed.
    held: Collection[Name] = ()
    listing_held: bool = False
    # The status for an object, whose name is text here because it comes from JSON.
    refused: dict[str, int] = field(default_factory=dict)
    # Bodies stop halfway until that is changed, or take this long.
    cut: bool = False
    drip: float = 0
    # The least and the most time of a read, and of a page of a listing.
    latency: Sequence[float] = (0, 0)
    listing_latency: Sequence[float] = (0, 0)
    # In place of `latency`, S3's usual: lognormal, with a median of 27 ms and a sigma of 0.62.
    usual_latency: bool = False
    # Bytes a second, which the answers take one after another.
    link: float = 0
    # Between these times on the monotonic clock, every read gets status 500.
    outage: Sequence[float] = (0, 0)
    # A share of the reads, and the bounds that they have instead.
    tail: Sequence[float] = (0, 0, 0)
    # Objects that always take `slow_seconds`.
    slow: Collection[Name] = ()
    slow_seconds: float = 0
    # A time on the monotonic clock, and by how much `latency` is multiplied from then on.
    brownout: Sequence[float] = (0, 1)
    seed: int = 0

    def __post_init__(self) -> None:
        self.counts, self._changed = Counts(), asyncio.Event()
        self._attempts: Counter[str] = Counter()
        self._link_free_at = 0.0

    def control(self, method: str, body: bytes) -> dict[str, Any]:
        if method == "POST":
            changes = json.loads(body)
            assert changes.keys() <= vars(self).keys(), f"unknown fields among {list(changes)}"
            vars(self).update(changes)
            self._changed.set()
            self._changed = asyncio.Event()
            return {}
        counts = vars(self.counts)
        if method == "DELETE":
            self.counts, self._attempts = Counts(), Counter()
        return counts

    async def wait_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            await self._changed.wait()

    def delay(self, name: Name, start: str) -> float:
        """Chance depends on the seed, the request and how often it came, so runs meet the same."""
        if name in self.slow:
            return self.slow_seconds
        if not (self.latency[1] or self.tail[0] or self.usual_latency):
            return 0
        self._attempts[request := f"{name} {start or 0}"] += 1
        draw = random.Random(f"{self.seed} {request} {self._attempts[request]}")
        if draw.random() < self.tail[0]:
            return draw.uniform(*self.tail[1:])
        if self.usual_latency:
            return 0.027 * draw.lognormvariate(0, 0.62)
        began, factor = self.brownout
        return draw.uniform(*self.latency) * (factor if time.monotonic() > began else 1)

    async def carry(self, size: int) -> None:
        now = time.monotonic()
        self._link_free_at = max(self._link_free_at, now) + size / self.link
        await asyncio.sleep(self._link_free_at - now)


@dataclass
class Computed(Prefix):
    """Objects that are computed from their keys, so that millions cost nothing."""

    count: int = 0
    size: int = 0
    version: int = 1

    def name_of(self, key: str) -> int | None:
        leaf = key.partition("/")[2]
        return int(leaf) if leaf.isdigit() and int(leaf) < self.count else None

    def find(self, key: str) -> Entry:
        return Entry(key, self.size, f'"v{self.version}"')

    def page(self, prefix: str, after: str) -> tuple[Iterator[Entry], bool]:
        """Also whether another page follows."""
        top, indices = prefix.partition("/")[0], range(self.count)

        def key(index: int) -> str:
            return f"{top}/{key_of(index)}"

        start = max(bisect_left(indices, prefix, key=key), bisect_right(indices, after, key=key))
        rest = indices[start : bisect_right(indices, prefix + "~", key=key)]
        return (self.find(key(index)) for index in rest[:PAGE]), len(rest) > PAGE

    def read(self, key: str, start: int, stop: int) -> bytes:
        return content(int(key.partition("/")[2]), self.size)[start:stop]


@dataclass
class Folder(Prefix):
    """The files of a folder as they are now, if there is one."""

    root: str = ""

    def name_of(self, key: str) -> str:
        return key

    def find(self, key: str) -> Entry | None:
        with suppress(OSError, ValueError):
            if self.root and stat.S_ISREG((found := os.stat(f"{self.root}/{key}")).st_mode):
                return Entry(key, found.st_size, f'"{found.st_mtime_ns:x}-{found.st_size:x}"')
        return None

    def page(self, prefix: str, after: str) -> tuple[Iterator[Entry], bool]:
        """All of them, since each page would take another walk."""
        paths = Path(self.root, prefix.rpartition("/")[0]).rglob("*") if self.root else ()
        keys = sorted(str(path.relative_to(self.root)) for path in paths)
        wanted = (key for key in keys if key.startswith(prefix) and key > after)
        return filter(None, map(self.find, wanted)), False

    def read(self, key: str, start: int, stop: int) -> bytes:
        file = os.open(f"{self.root}/{key}", os.O_RDONLY)
        try:
            return os.pread(file, stop - start, start)
        finally:
            os.close(file)


prefixes: dict[str, Computed | Folder] = {"": Folder()}


def prefix_of(key: str) -> Computed | Folder:
    return prefixes.get(key.partition("/")[0]) or prefixes[""]


def head(status: int, length: int, more: str = "") -> bytes:
    return f"HTTP/1.1 {status} Status\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def reply(status: int, text: str = "") -> bytes:
    body = text.encode()
    return head(status, len(body)) + body


async def list_page(query: dict[str, str]) -> bytes:
    prefix = prefix_of(wanted := query.get("prefix", ""))
    after = query.get("continuation-token") or query.get("start-after", "")
    prefix.counts.listings += not after
    await asyncio.sleep(random.uniform(*prefix.listing_latency))
    await prefix.wait_while(lambda: prefix.listing_held)
    entries, more = prefix.page(wanted, after)
    parts, last = [f"<IsTruncated>{str(more).lower()}</IsTruncated>"], ""
    for key, size, etag in entries:
        last = escape(key)
        parts.append(
            f"<Contents><Key>{last}</Key><Size>{size}</Size><ETag>{etag}</ETag>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        )
    if more:
        parts.append(f"<NextContinuationToken>{last}</NextContinuationToken>")
    return reply(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>")


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def serve(self) -> None:
        self.writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A client hangs up on the loser of a hedge, and a test may delete a file that is read.
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                await self._answer((await self.reader.readuntil(b"\r\n\r\n")).decode())
                await self.writer.drain()
        self.writer.close()

    async def _answer(self, request: str) -> None:
        first, *lines = request.strip().split("\r\n")
        method, target, _ = first.split()
        headers = {n.lower(): v.strip() for n, _, v in (line.partition(":") for line in lines)}
        path, _, query = target.partition("?")
        if path.startswith("/_control/"):
            body = await self.reader.readexactly(int(headers.get("content-length", 0)))
            prefix = prefixes.setdefault(path.removeprefix("/_control/"), Computed())
            self.writer.write(reply(200, json.dumps(prefix.control(method, body))))
        elif "list-type" in query:
            self.writer.write(await list_page(dict(parse_qsl(query))))
        elif status := await self._get(method, unquote(path).removeprefix("/bucket/"), headers):
            self.writer.write(reply(status))

    async def _get(self, method: str, key: str, headers: dict[str, str]) -> int | None:
        """Sends the object, or returns the status of an error."""
        prefix = prefix_of(key)
        if (name := prefix.name_of(key)) is None:
            return 404
        first, _, last = headers.get("range", "").removeprefix("bytes=").partition("-")
        prefix.counts.requests[name] += 1
        if delay := prefix.delay(name, first):
            await asyncio.sleep(delay)
        await prefix.wait_while(lambda: name in prefix.held)
        if status := prefix.refused.get(str(name)):
            return status
        if prefix.outage[0] <= time.monotonic() < prefix.outage[1]:
            return 500
        if (found := prefix.find(key)) is None:
            prefix.counts.reads.append(Read(key, 0, 0))
            return 404
        if headers.get("if-match", found.etag) != found.etag:
            return 412
        status, start, stop = 200, 0, found.size
        more = f"ETag: {found.etag}\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
        if first or last:
            status, start = 206, int(first) if first else max(0, found.size - int(last))
            stop = min(found.size, int(last) + 1) if first and last else found.size
            if start >= found.size:
                return 416
            more += f"Content-Range: bytes {start}-{stop - 1}/{found.size}\r\n"
        opening = head(status, stop - start, more)
        if method == "HEAD":
            return self.writer.write(opening)
        prefix.counts.reads.append(Read(key, start, stop - start))
        if self.reader.at_eof() or self.writer.is_closing():
            raise ConnectionError
        prefix.counts.bytes += stop - start
        if prefix.link:
            await prefix.carry(stop - start)
        if prefix.cut or prefix.drip:
            await self._send_slowly(prefix, opening, prefix.read(key, start, stop))
        elif isinstance(prefix, Folder) and stop - start >= SENDFILE_FROM:
            await self._send_file(opening, f"{prefix.root}/{key}", start, stop)
        else:
            self.writer.writelines([opening, prefix.read(key, start, stop)])
        return None

    async def _send_slowly(self, prefix: Prefix, opening: bytes, body: bytes) -> None:
        self.writer.write(opening)
        for piece in range(PIECES):
            if piece == PIECES // 2:
                await prefix.wait_while(lambda: prefix.cut)
            self.writer.write(body[len(body) * piece // PIECES : len(body) * (piece + 1) // PIECES])
            await self.writer.drain()
            await asyncio.sleep(prefix.drip / PIECES)

    async def _send_file(self, opening: bytes, path: str, start: int, stop: int) -> None:
        """The client has read the last answer, so the writer holds nothing that must go first."""
        client = socket.socket(fileno=os.dup(self.writer.get_extra_info("socket").fileno()))

        def send() -> None:
            with client, open(path, "rb") as file:
                # With any timeout the socket stays non-blocking, as the event loop needs it.
                client.settimeout(3600)
                client.sendall(opening)
                client.sendfile(file, start, stop - start)

        await asyncio.get_running_loop().run_in_executor(SENDERS, send)


async def serve(descriptor: int) -> None:
    listener = socket.socket(fileno=descriptor)
    await asyncio.start_server(lambda *ends: Connection(*ends).serve(), sock=listener, backlog=4096)
    # Standard input closes when whoever started this ends, even by a kill.
    await asyncio.to_thread(sys.stdin.read)
    # A thread that sends to a stalled client would hold up the exit.
    os._exit(0)


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    run(serve(int(sys.argv[1])))
