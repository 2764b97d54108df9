"""Whole files, from Python."""

import os
import signal
import tempfile
import threading
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import tailcut
import torch
from minio_server import minio_with
from processes import command_json, eventually, python
from store import content, key_of, variables


def holds(path, objects):
    expected = {key_of(index): content(index, objects.size) for index in range(objects.count)}
    return {file.name: file.read_bytes() for file in path.iterdir()} == expected


@pytest.fixture
def disk():
    """Two copies of a model are too much for memory, and for the folders that pytest keeps."""
    with tempfile.TemporaryDirectory() as path:
        yield Path(path).resolve()


def test_a_real_model_comes_through_a_real_s3_server_with_every_tensor(disk):
    original = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    (disk / "files").mkdir()
    (disk / "files" / "model.safetensors").symlink_to(original)
    with minio_with(disk / "files", disk) as endpoint:
        options = {"cache_dir": disk / "cache", "storage_options": variables(endpoint)}
        path = tailcut.fetch(
            "s3://bucket/model.safetensors", preload=True, cache_size="1GiB", **options
        )
    assert path.is_relative_to(disk / "cache")
    expected, found = map(safetensors.torch.load_file, [original, path])
    assert len(expected) > 70
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())
    tailcut.release(path)


def test_a_copy_is_pinned_until_it_is_released(store):
    objects = store.objects(3)
    path = tailcut.fetch(objects.url, hedge_budget=0)
    assert isinstance(path, Path)
    assert tailcut.fetch(objects.url) == path
    assert command_json("evict", "--all")["freed"] == 0
    assert holds(path, objects)
    assert set(objects.reads().values()) == {1}
    assert [bundle["name"] for bundle in tailcut.Cache().status()["bundles"]] == [objects.url]
    tailcut.release(path)
    tailcut.release(path)
    assert tailcut.Cache().evict(objects.url) > 0
    assert not path.exists()


def test_a_forked_child_shares_the_copy_and_cannot_end_its_parents_pin(store, start):
    objects = store.objects(2)
    path = tailcut.fetch(objects.url)

    def child():
        tailcut.release(path)
        again = tailcut.fetch(objects.url, refresh="never")
        tailcut.release(again)
        return again

    assert start(child).result() == path
    tailcut.Cache().evict_all()
    assert holds(path, objects)
    tailcut.release(path)


def test_without_a_cache_the_copy_lasts_as_long_as_the_process(store):
    script = """
        import sys, tailcut
        path = tailcut.fetch(sys.argv[1], cache_size=0, include="*1")
        print(path, len(list(path.iterdir())))
    """
    done = python(script, store.objects(3).url)
    path, count = done.stdout.split()
    assert count == "1"
    assert "temporary folder" in done.stderr
    assert not Path(path).exists()


def test_other_threads_run_and_ctrl_c_ends_a_fetch(store, start):
    objects = store.objects(2, held=[1])

    def child():
        def interrupt():
            eventually(lambda: objects.reads()[1])
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            tailcut.fetch(objects.url)
        objects.release()
        return holds(tailcut.fetch(objects.url), objects)

    assert start(child).result()


def test_errors_are_pythons_own(folder):
    with pytest.raises(FileNotFoundError, match="absent"):
        tailcut.fetch(folder / "absent")
    with pytest.raises(ValueError, match="refresh"):
        tailcut.fetch(folder, refresh="sometimes")
