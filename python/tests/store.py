"""A loopback store that speaks enough S3 for tailcut, with faults and request counts.

It runs in a process of its own, so that forks, signals and the GIL of its clients leave it alone.
Its objects are computed from their keys, so a dataset of millions costs nothing.
"""

import asyncio
import hashlib
import http.client
import json
import random
import socket
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

SECRET = "dummy-secret-key"
PAGE = 1000
PIECES = 10


def key_of(index):
    return f"{index:08}"


def content(index, size):
    return (hashlib.sha256(key_of(index).encode()).digest() * (size // 32 + 1))[:size]


def variables(endpoint):
    """Made-up credentials for `endpoint`, with no way to the user's own or a metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


def is_setting(name):
    """Whether a variable of the user's could redirect a client, or change a rank or a default."""
    prefixes = ("AWS_", "AZURE_", "GOOGLE_", "TAILCUT_", "SLURM_", "OMPI_", "PMI_")
    ours = name.startswith("TAILCUT_TEST_")
    others = name in ("RANK", "WORLD_SIZE") or name.upper().endswith("_PROXY")
    return others or (name.startswith(prefixes) and not ours)


class Store:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            self.port = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(listener.fileno())],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
            )
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def objects(self, count, size=256, **faults):
        objects = Objects(self.port, uuid.uuid4().hex, count, size)
        objects.set(count=count, size=size, **faults)
        return objects


@dataclass(frozen=True)
class Objects:
    """One dataset in the store, from any process."""

    port: int
    name: str
    count: int
    size: int

    @property
    def url(self):
        return f"s3://bucket/{self.name}"

    def set(self, **faults):
        """Changes fields of `Prefix`, and returns its counts."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", f"/{self.name}", json.dumps(faults))
        counts = json.load(connection.getresponse())
        connection.close()
        return counts

    def hold(self, indices):
        self.set(held=list(indices))

    def release(self):
        self.set(held=[], listing_held=False)

    def reads(self):
        """How often each index has been asked for."""
        return Counter({int(index): count for index, count in self.set()["reads"].items()})

    def listings(self):
        return self.set()["listings"]

    def is_right(self, sample):
        index = sample["__index__"]
        return (sample["__key__"], sample["data"]) == (key_of(index), content(index, self.size))


@dataclass
class Prefix:
    count: int = 0
    size: int = 0
    version: int = 1
    # Reads of these indices, and listings, get no answer until that is changed.
    held: list = field(default_factory=list)
    listing_held: bool = False
    # The status for an index, as text because it comes from JSON.
    refused: dict = field(default_factory=dict)
    # Bodies stop halfway until that is changed, or take this many seconds.
    cut: bool = False
    dribble: float = 0
    # Every read's least and most seconds; a share of them with other bounds; some that always take
    # `sick_seconds`.
    latency: tuple = (0, 0)
    tail: tuple = (0, 0, 0)
    sick: list = field(default_factory=list)
    sick_seconds: float = 0
    seed: int = 0

    def __post_init__(self):
        self.reads, self.listings, self.changed = Counter(), 0, asyncio.Event()

    def change(self, faults):
        vars(self).update(faults)
        self.changed.set()
        self.changed = asyncio.Event()
        return {"reads": self.reads, "listings": self.listings}

    async def wait_while(self, condition):
        while condition():
            await self.changed.wait()

    def delay(self, index):
        if index in self.sick:
            return self.sick_seconds
        draw = random.Random(f"{self.seed} {index} {self.reads[index]}")
        return draw.uniform(*(self.tail[1:] if draw.random() < self.tail[0] else self.latency))


prefixes = {}


def head(status, length, version=0):
    return (
        f'HTTP/1.1 {status} Status\r\nContent-Length: {length}\r\nETag: "v{version}"\r\n'
        "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n"
    ).encode()


def reply(status, text=""):
    return head(status, len(text)) + text.encode()


async def list_page(query):
    name = query.get("prefix", "").rstrip("/")
    prefix = prefixes.get(name) or Prefix()
    start = int(query.get("continuation-token", 0))
    prefix.listings += start == 0
    await prefix.wait_while(lambda: prefix.listing_held)
    stop = min(start + PAGE, prefix.count)
    entries = "".join(
        f"<Contents><Key>{name}/{key_of(index)}</Key><Size>{prefix.size}</Size>"
        f'<ETag>"v{prefix.version}"</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>'
        "</Contents>"
        for index in range(start, stop)
    )
    more = stop < prefix.count
    entries += f"<IsTruncated>{str(more).lower()}</IsTruncated>"
    entries += f"<NextContinuationToken>{stop}</NextContinuationToken>" if more else ""
    return reply(200, f"<ListBucketResult>{entries}</ListBucketResult>")


async def send_object(writer, path, headers):
    name, _, key = path.partition("/")
    prefix = prefixes.get(name)
    if prefix is None or not key.isdigit() or int(key) >= prefix.count:
        return writer.write(reply(404))
    index = int(key)
    prefix.reads[index] += 1
    await asyncio.sleep(prefix.delay(index))
    await prefix.wait_while(lambda: index in prefix.held)
    if status := prefix.refused.get(str(index)):
        return writer.write(reply(status))
    if headers.get("if-match") not in (None, f'"v{prefix.version}"'):
        return writer.write(reply(412))
    body = content(index, prefix.size)
    start = head(200, len(body), prefix.version)
    if not (prefix.cut or prefix.dribble):
        return writer.write(start + body)
    writer.write(start)
    for piece in range(PIECES):
        if piece == PIECES // 2:
            await prefix.wait_while(lambda: prefix.cut)
        writer.write(body[len(body) * piece // PIECES : len(body) * (piece + 1) // PIECES])
        await writer.drain()
        await asyncio.sleep(prefix.dribble / PIECES)


async def converse(reader, writer):
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            method, target, _ = first.split()
            headers = {n.lower(): v.strip() for n, _, v in (line.partition(":") for line in lines)}
            url = urlsplit(target)
            if method == "POST":
                faults = json.loads(await reader.readexactly(int(headers["content-length"])))
                counts = prefixes.setdefault(url.path[1:], Prefix()).change(faults)
                writer.write(reply(200, json.dumps(counts)))
            elif "list-type" in url.query:
                writer.write(await list_page(dict(parse_qsl(url.query))))
            else:
                await send_object(writer, unquote(url.path).removeprefix("/bucket/"), headers)
            await writer.drain()
    writer.close()


async def serve(descriptor):
    await asyncio.start_server(converse, sock=socket.socket(fileno=descriptor), backlog=4096)
    # Standard input closes when whoever started this ends, even by a kill.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    asyncio.run(serve(int(sys.argv[1])))
