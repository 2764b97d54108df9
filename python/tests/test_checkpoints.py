"""Saving and loading checkpoints in one process."""

import gc
import io
import json
import os
import pickle
import resource
import signal
import zipfile
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest
import tailcut
import torch
from processes import eventually
from safetensors.torch import load_file, save_file
from saving import elsewhere, files, save, states, stored
from store import SECRET

MIB = 1 << 20


@pytest.fixture
def checkpoints(folder):
    with tailcut.Checkpoints(folder / "run") as checkpoints:
        yield checkpoints


def test_the_usual_writers_work_and_another_node_loads_what_they_wrote(proxy, folder):
    weights, config = {"weight": torch.randn(600, 600)}, {"name": "grüße", "sizes": [1] * 30_000}
    array = np.arange(100_000, dtype=">u4").reshape(1000, 100)
    (folder / "extra/inner").mkdir(parents=True)
    (folder / "extra/inner/notes #1.txt").write_text("notes")
    with tailcut.Checkpoints(proxy.url) as checkpoints, checkpoints.save("step-1") as checkpoint:
        with checkpoint.open("model.pt") as file:
            torch.save(weights, file)
        # These are left open.
        torch.save(weights, checkpoint.open("old.pt"), _use_new_zipfile_serialization=False)
        pickle.dump(array, checkpoint.open(Path("a/b.pickle")), protocol=5)
        np.save(checkpoint.open("array.npy"), array.T)
        np.savez(checkpoint.open("arrays.npz"), array=array)
        json.dump(config, checkpoint.open("config.json", "w"), ensure_ascii=False)
        with zipfile.ZipFile(checkpoint.open("files.zip"), "w") as archive:
            archive.writestr("inside", b"zipped")
        save_file(weights, checkpoint.folder / "model.safetensors")
        checkpoint.write("raw", array)
        checkpoint.write("empty", b"")
        checkpoint.copy(folder / "extra", __file__)

    with tailcut.Checkpoints(proxy.url, folder / "other") as other:
        found = other.fetch(other.latest(), preload=True)
        assert torch.load(found / "model.pt", mmap=True)["weight"].equal(weights["weight"])
        assert torch.load(found / "old.pt")["weight"].equal(weights["weight"])
        assert load_file(found / "model.safetensors")["weight"].equal(weights["weight"])
        assert np.array_equal(pickle.loads((found / "a/b.pickle").read_bytes()), array)
        assert np.array_equal(np.load(found / "array.npy", mmap_mode="r"), array.T)
        assert np.array_equal(np.load(found / "arrays.npz")["array"], array)
        assert json.loads((found / "config.json").read_bytes()) == config
        assert zipfile.ZipFile(found / "files.zip").read("inside") == b"zipped"
        contents = files(found)
        assert (contents["raw"], contents["empty"]) == (array.tobytes(), b"")
        assert contents["inner/notes #1.txt"] == b"notes"
        assert contents["test_checkpoints.py"] == Path(__file__).read_bytes()
        [listed] = other.list()
        assert (listed.name, listed.state) == ("step-1", "committed")
        assert (listed.attempt, listed.world_size) == (checkpoint.attempt, 1)
        assert (listed.files, listed.bytes) == (12, sum(map(len, contents.values())))
        assert listed.saved <= datetime.now(timezone.utc)


def test_what_is_changed_after_it_was_written_does_not_reach_a_stalled_store(proxy):
    tensor, array, buffer = torch.ones(MIB // 4), np.ones(MIB, np.uint8), bytearray(b"small")
    proxy.hold()
    with tailcut.Checkpoints(proxy.url) as checkpoints:
        with checkpoints.save("step-1") as checkpoint:
            torch.save(tensor, checkpoint.open("tensor"))
            checkpoint.open("array").write(array)
            checkpoint.open("buffer").write(buffer)
            tensor.zero_()
            array[:], buffer[:] = 0, b""
        assert (states(checkpoints), checkpoints.pending) == ([("step-1", "staged")], 1)
        assert checkpoints.latest() is None
        with pytest.raises(TimeoutError, match="1 staged checkpoint"):
            checkpoints.wait("10ms")
        with pytest.raises(FileNotFoundError, match="only staged"):
            checkpoints.fetch("step-1")
        proxy.release()
        checkpoints.wait()
        assert (checkpoints.latest(), checkpoints.pending) == ("step-1", 0)
        assert len(files(checkpoints.fetch())) == 3
        assert not proxy.answered("GET", "/tensor")
    found = stored(proxy.url)
    assert torch.load(io.BytesIO(found["tensor"])).equal(torch.ones(MIB // 4))
    assert (found["array"], found["buffer"]) == (b"\1" * MIB, b"small")


@pytest.mark.parametrize("cache_size", [None, 0])
def test_an_exception_in_the_block_leaves_the_old_checkpoint_whole(folder, cache_size):
    with tailcut.Checkpoints(folder / "run", cache_size=cache_size) as checkpoints:
        save(checkpoints, "last", b"old")
        checkpoints.wait()
        with pytest.raises(ZeroDivisionError), checkpoints.save("last", overwrite=True) as draft:
            draft.write("whole", b"new")
            file = draft.open("model.bin")
            file.write(bytes(MIB))
            raise ZeroDivisionError
        assert file.closed
        checkpoints.save("never-ended").open("model.bin").write(b"half")
        del draft, file
        gc.collect()
    with tailcut.Checkpoints(folder / "run", cache_size=cache_size) as restarted:
        restarted.wait()
        assert states(restarted) == [("last", "committed")]
    assert stored(folder / "run") == {"model.bin": b"old"}


@pytest.mark.parametrize("mode", ["wb", "w"])
def test_a_file_that_was_cut_short_is_not_staged_when_its_exception_is_caught(checkpoints, mode):
    with (
        pytest.raises(tailcut.Error, match="cut short by KeyError"),
        checkpoints.save("step-1") as checkpoint,
        pytest.raises(KeyError),
        checkpoint.open("model", mode),
    ):
        raise KeyError
    assert checkpoints.list() == []


def test_a_name_is_replaced_only_on_request_and_old_ones_are_pruned(folder):
    with tailcut.Checkpoints(folder / "run", keep=2, staging_dir=folder / "staging") as checkpoints:
        for name in ("3", "2", "1"):
            save(checkpoints, name, name)
            checkpoints.wait()
        with pytest.raises(FileExistsError, match="overwrite"):
            checkpoints.save("2")
        save(checkpoints, "2", b"again", overwrite=True)
        checkpoints.wait()
        assert states(checkpoints) == [("1", "committed"), ("2", "committed")]
        assert checkpoints.fetch().is_relative_to(folder / "staging")
    assert stored(folder / "run") == {"model.bin": b"again"}


def test_a_refused_upload_is_raised_and_can_be_discarded(proxy):
    proxy.refusing = True
    with tailcut.Checkpoints(proxy.url) as checkpoints:
        save(checkpoints, "step-1")
        with pytest.raises(PermissionError, match="checkpoint flush"):
            checkpoints.wait()
        assert states(checkpoints) == [("step-1", "staged")]
        assert (checkpoints.discard("step-1"), checkpoints.list()) == (1, [])


def test_ranks_without_a_process_group_name_their_attempt(checkpoints, monkeypatch):
    with checkpoints.save("step-1", attempt="job-7", rank=1, world_size=2) as checkpoint:
        checkpoint.write("one", b"1")
    checkpoints.wait()
    assert checkpoints.latest(job="job-7") is None

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with tailcut.Checkpoints(checkpoints.store, distributed=True) as launched:
        with pytest.raises(ValueError, match="init_process_group"):
            launched.save("step-1")
        with launched.save("step-1", attempt="job-7") as checkpoint:
            checkpoint.write("zero", b"0")
        launched.wait()
        assert (launched.latest(), launched.latest(job="job-7")) == ("step-1", None)
    assert stored(checkpoints.store) == {"zero": b"0", "one": b"1"}
    assert stored(checkpoints.store, rank=1) == {"one": b"1"}


def test_a_fetched_checkpoint_stays_until_it_is_released(checkpoints, folder):
    save(checkpoints, "step-1")
    checkpoints.wait()
    cache = tailcut.Cache(folder / "other")
    with tailcut.Checkpoints(checkpoints.store, folder / "other") as other:
        found = other.fetch()
        gc.collect()
        cache.evict_all()
        assert files(found) == {"model.bin": b"weights"}
        other.release(found)
        eventually(lambda: cache.evict_all() >= 0 and not found.exists())


def test_wrong_calls_say_what_is_wrong_and_lose_nothing(checkpoints, folder):
    with pytest.raises(FileNotFoundError, match=r"latest\(\) is None"):
        checkpoints.fetch(checkpoints.latest())
    for name in ("", "a/b", "..", "latest"):
        with pytest.raises(ValueError, match="name"):
            checkpoints.save(name)
    with pytest.raises(ValueError, match="both rank and world_size"):
        checkpoints.save("step-1", rank=0)
    with pytest.raises(ValueError, match="keep"):
        tailcut.Checkpoints(folder / "run", keep=0)
    with pytest.raises(ValueError, match="no files"), checkpoints.save("step-1"):
        pass

    with checkpoints.save("step-1") as checkpoint:
        file = checkpoint.open("kept")
        for path, mode in [("../up", "wb"), ("/root", "wb"), ("kept", "wb"), ("a", "rb")]:
            with pytest.raises(ValueError):
                checkpoint.open(path, mode)
        with pytest.raises(LookupError):
            checkpoint.open("text", "w", encoding="no-such-encoding")
        for data, error in [("text", TypeError), (np.eye(4)[::2, ::2], BufferError)]:
            with pytest.raises(error):
                file.write(data)
        with pytest.raises(io.UnsupportedOperation):
            file.seek(0)
        assert (file.write(np.ones(2, np.uint16)), file.tell()) == (4, 4)
    for late in (lambda: file.write(b"late"), lambda: checkpoint.write("late", b"")):
        with pytest.raises(ValueError):
            late()
    checkpoints.close()
    with pytest.raises(ValueError, match="closed"):
        checkpoints.latest()
    assert stored(folder / "run") == {"kept": b"\1\0\1\0"}


def test_a_pickle_works_and_holds_no_credentials(proxy):
    with tailcut.Checkpoints(proxy.url, keep=1) as checkpoints:
        pickled = pickle.dumps(checkpoints)
    assert SECRET.encode() not in pickled
    with pickle.loads(pickled) as copy:
        save(copy, "step-1")
        copy.wait()
        save(copy, "step-2")
    with elsewhere(proxy.url) as other:
        assert states(other) == [("step-2", "committed")]


def test_torch_save_makes_no_copy_of_a_tensor(folder, start):
    def growth():
        tensor = torch.ones(128 * MIB, dtype=torch.uint8)
        checkpoints = tailcut.Checkpoints(folder / "run")
        with checkpoints.save("step-1") as checkpoint:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            torch.save(tensor, checkpoint.open("model.pt"))
            after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            checkpoint.abandon()
        return (after - before) << 10

    assert start(growth).result() < 64 * MIB


def test_ctrl_c_ends_a_wait_and_a_write_that_waits_for_the_store(proxy, start):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # With no disk, a write goes straight to the store, which takes only so much ahead.
        direct = tailcut.Checkpoints(proxy.url, cache_size=0)
        with pytest.raises(KeyboardInterrupt), direct.save("direct") as checkpoint:
            torch.save(torch.empty(512 * MIB, dtype=torch.uint8), checkpoint.open("first.pt"))
        checkpoints = tailcut.Checkpoints(proxy.url)
        with pytest.raises(KeyboardInterrupt):
            with checkpoints.save("staged") as checkpoint:
                checkpoint.write("second.pt", b"weights")
            Path("staged").touch()
            checkpoints.wait()
        Path("interrupted").touch()
        checkpoints.wait()
        return states(checkpoints)

    proxy.hold(".pt")
    child = start(interrupted)
    eventually(lambda: proxy.stopped)
    os.kill(child.pid, signal.SIGINT)
    eventually(Path("staged").exists)
    os.kill(child.pid, signal.SIGINT)
    eventually(Path("interrupted").exists)
    proxy.release()
    assert child.result() == [("staged", "committed")]
