"""Key lists: their order, their URLs and their checks, in every process of a run."""

import pickle
import threading
from collections.abc import Iterator
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
import tailcut
from tailcut.torch import Sampler
from torch.utils.data import DataLoader

SIGNATURE = "X-Amz-Credential=SECRET&X-Amz-Signature=SECRET"


class Site(ThreadingHTTPServer):
    """Answers only to targets as they were written."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.files: dict[str, bytes] = {}
        self.asked: list[str] = []
        self.root = f"http://127.0.0.1:{self.server_port}/d"

    def put(self, name: str, data: bytes) -> str:
        self.files[f"/d/{name}"] = data
        return f"{self.root}/{name}"


class Handler(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        self.server.asked.append(self.path)
        data = self.server.files.get(self.path, b"")
        self.send_response(200 if data else 403)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", sha256(data).hexdigest())
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@pytest.fixture
def site() -> Iterator[Site]:
    with Site() as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def read(data: Any, **options: Any) -> list[bytes]:
    return [sample["data"] for sample in DataLoader(data, batch_size=None, **options)]


def test_each_index_is_that_of_the_list_also_in_a_pickle(tmp_path: Path) -> None:
    keys = ["z.jpg", "b.manifest", "._c.jpg", "z.jpg", "a.jpg"]
    (folder := tmp_path / "data").mkdir()
    for key in keys:
        (folder / key).write_text(key)
    data = tailcut.Dataset(folder, tmp_path / "cache", keys=keys)
    for copy in (data, pickle.loads(pickle.dumps(data))):
        assert [sample["data"].decode() for sample in copy] == list(copy.keys()) == keys
    assert data.index("z.jpg") == 0
    assert data.get(3, deadline=60)["__index__"] == data.get_or_substitute(3, 60)["__index__"] == 3
    of_a_set = tailcut.Dataset(folder, tmp_path / "cache", keys=set(keys))
    assert list(of_a_set.keys()) == sorted(set(keys))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_signed_urls_and_a_run_checks_each_once(
    site: Site, tmp_path: Path, start: str
) -> None:
    names = [f"img(1)+?id={nth}&{SIGNATURE}" for nth in (3, 1, 2, 0)]
    wanted = [b"3", b"1", b"2", b"0"]
    urls = list(map(site.put, names, wanted))
    workers = {"num_workers": 1, "multiprocessing_context": start}

    def opened() -> tailcut.Dataset:
        return tailcut.Dataset(site.root, tmp_path, keys=urls, hedge_budget=0)

    assert read(opened(), **workers) == wanted
    wanted[1] = b"new"
    site.put(names[1], b"new")
    data = opened()
    assert list(data.keys()) == [name.partition("&")[0] for name in names]
    assert data.warm()["fetched"] == 1
    site.asked.clear()
    assert read(data, **workers) == wanted
    assert site.asked == []


def test_a_sampler_checks_for_its_workers(site: Site, tmp_path: Path) -> None:
    urls = [site.put(f"{nth}.jpg", b"%d" % nth) for nth in range(20)]
    tailcut.Dataset(site.root, tmp_path, keys=urls).warm()
    site.asked.clear()
    data = tailcut.Dataset(site.root, tmp_path, keys=urls, hedge_budget=0)
    sampler = Sampler(data, on_late="wait")
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert sorted(map(int, read(data, sampler=sampler, num_workers=2))) == list(range(20))
    assert len(site.asked) == 20


def test_a_signature_is_in_no_pickle_message_or_file(site: Site, tmp_path: Path) -> None:
    url = site.put(f"a.jpg?rev=v1&{SIGNATURE}", b"a")
    data = tailcut.Dataset(f"{site.root}?rev=v1", tmp_path, keys=[url])
    assert data[0] == {"__key__": "a.jpg", "__index__": 0, "data": b"a"}
    data.save_manifest(tmp_path / "saved")
    copy = pickle.loads(pickle.dumps(data))
    assert copy.root == f"{site.root}?rev=v1"
    with pytest.raises(PermissionError, match="no manifest or pickle keeps") as denied:
        copy[0]
    with pytest.raises(KeyError) as missing:
        data[url]
    shown = f"{data!r} {denied.value} {missing.value}".encode()
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"SECRET" in text for text in [shown, pickle.dumps(data), *stored])
