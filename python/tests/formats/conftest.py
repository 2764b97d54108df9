import os
import shutil
import tempfile
from pathlib import Path

import pytest
from store import Store

pytest.register_assert_rewrite("comparing")

from comparing import compare  # noqa: E402

# Hugging Face's libraries read these when they are imported.
os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session")
def shared_file_store():
    root = tempfile.mkdtemp(prefix="pytest-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
    with Store(Path(root)) as store:
        yield store
    shutil.rmtree(root)


@pytest.fixture
def bucket(shared_file_store, monkeypatch):
    """The store behind `s3://` in this test."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", shared_file_store.endpoint)
    shared_file_store.take_reads()
    return shared_file_store


@pytest.fixture
def shards(bucket):
    """An empty folder that the store serves."""
    path = Path(tempfile.mkdtemp(prefix="data-", dir=bucket.root))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def check(bucket, shards, folder):
    """Compares what tailcut reads from `shards` through the store with the expected samples."""

    def check(expected, **options):
        caches = Path(tempfile.mkdtemp(dir=folder))
        compare(bucket.url(shards), expected, caches, bucket, **options)

    return check
