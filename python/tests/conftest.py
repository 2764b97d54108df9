import gc
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
from processes import Child
from proxy import empty_minio, proxy_to
from store import Store, is_setting, variables

# Before PyTorch is imported: a pool of OpenMP threads does not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session", autouse=True)
def store():
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    # Forked children would copy every page that the collector visits.
    gc.freeze()
    with Store() as store:
        os.environ.update(variables(store.endpoint))
        yield store


@pytest.fixture
def folder():
    """In memory, because deleting many small files from a disk can take minutes."""
    path = tempfile.mkdtemp(prefix="pytest-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
    yield Path(path)
    gc.collect()
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(autouse=True)
def cache_dir(folder, monkeypatch):
    """The default of every dataset and command in a test."""
    monkeypatch.setenv("TAILCUT_CACHE_DIR", str(folder / "cache"))
    return folder / "cache"


@pytest.fixture(autouse=True)
def outside_the_checkout(folder, monkeypatch):
    """Or a new interpreter would import the package's source from its working directory."""
    monkeypatch.chdir(folder)


@pytest.fixture
def bucket(folder, monkeypatch):
    """A store of the files in `folder`."""
    with Store(folder) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
        yield store


@pytest.fixture
def start():
    """Starts a `Child`, which does not outlive the test."""
    children = []

    def start(function, *arguments):
        children.append(Child(function, *arguments))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def job(start, folder):
    """`ranks.launch`, imported only by the tests that need PyTorch."""
    from ranks import launch

    return partial(launch, start, folder)


@pytest.fixture(scope="session")
def minio():
    with empty_minio("/dev/shm" if os.path.isdir("/dev/shm") else None) as endpoint:
        yield endpoint


@pytest.fixture
def proxy(minio, monkeypatch):
    """A store that takes writes, with a prefix of the test's own in `proxy.url`."""
    with proxy_to(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy
