"""A loopback S3 store for the tests and benchmarks, with faults and request counts.

Its server runs in a process of its own, so that forks, signals and the GIL of its clients leave it
alone. It serves datasets whose objects are computed from their keys, and the files of a folder.
"""

import http.client
import json
import random
import socket
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

SECRET = "dummy-secret-key"

_MIB = 1 << 20
_NOISE = memoryview(random.Random(0).randbytes(4 * _MIB))


def key_of(index: int) -> str:
    return f"{index:08}"


def content(index: int, size: int) -> bytes:
    """The index in eight bytes, and then noise that does not compress."""
    noise = _NOISE[index * 4099 % _MIB :]
    repeats, rest = divmod(max(0, size - 8), len(noise))
    return b"".join([index.to_bytes(8, "little")[:size], *[noise] * repeats, noise[:rest]])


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


class Read(NamedTuple):
    key: str
    start: int
    size: int


class Store:
    """Each request for the files of `root` waits between the two `latency` bounds, in seconds."""

    def __init__(self, root: Path | None = None, latency: tuple[float, float] = (0, 0)) -> None:
        server = Path(__file__).with_name("store_server.py")
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            self.port: int = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, server, str(listener.fileno())],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
            )
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.root, self.files = root, Prefix(self.port, "")
        if root is not None:
            self.files.set(root=str(root), latency=latency, listing_latency=latency)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def objects(self, count: int, size: int = 256, name: str = "", **faults: Any) -> "Objects":
        objects = Objects(self.port, name or uuid.uuid4().hex, count, size)
        objects.set(count=count, size=size, **faults)
        return objects

    def url(self, path: Path) -> str:
        return f"s3://bucket/{path.relative_to(self.root)}"

    def http_path(self, path: Path) -> str:
        return f"/bucket/{path.relative_to(self.root)}"

    def take_reads(self) -> list[Read]:
        """The reads of files since the last call, with the bytes that each asked for."""
        return [Read(*read) for read in self.files.counts(reset=True)["reads"]]


@dataclass(frozen=True)
class Prefix:
    """Objects of the store that share their faults and counts, from any process."""

    port: int
    name: str

    def set(self, **faults: Any) -> None:
        """Changes fields of `store_server.Prefix`."""
        self._request("POST", json.dumps(faults))

    def counts(self, reset: bool = False) -> dict[str, Any]:
        """The fields of `store_server.Counts`."""
        return self._request("DELETE" if reset else "GET")

    def _request(self, method: str, body: str | None = None) -> dict[str, Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"/_control/{self.name}", body)
            return json.load(connection.getresponse())


@dataclass(frozen=True)
class Objects(Prefix):
    """One computed dataset."""

    count: int
    size: int

    @property
    def url(self):
        return f"s3://bucket/{self.name}"

    def hold(self, indices):
        self.set(held=list(indices))

    def release(self):
        self.set(held=[], listing_held=False)

    def reads(self):
        """How often each index has been asked for."""
        return Counter({int(index): n for index, n in self.counts()["requests"].items()})

    def listings(self):
        return self.counts()["listings"]

    def is_right(self, sample):
        index = sample["__index__"]
        return (sample["__key__"], sample["data"]) == (key_of(index), content(index, self.size))
