"""Habits around checkpoints, paths and pickles, none of which may lose data or show a secret."""

import gzip
import io
import os
import pickle
import signal
import zipfile
from functools import partial
from pathlib import Path

import pytest
import tailcut
import torch.distributed as distributed
from processes import command_json, eventually, has_ended
from saving import elsewhere, on_ranks, save, states, stored
from tailcut.torch import ImageFolder, Sampler
from torch.testing._internal.distributed import fake_pg  # noqa: F401


def names(store):
    with elsewhere(store) as checkpoints:
        return [it.name for it in checkpoints.list()]


def test_a_script_that_only_asks_for_the_latest_deletes_nothing(folder):
    Path("model.bin").write_text("old")
    command_json("checkpoint", "put", "run", "step-9", "model.bin", "--no-wait", "--keep", 1)
    with elsewhere(folder / "run") as other:
        for step in range(6):
            save(other, f"step-{step}")
    with tailcut.Checkpoints(folder / "run", keep=1) as checkpoints:
        checkpoints.wait()
        assert checkpoints.latest() == "step-5"
    assert len(names(folder / "run")) == 7


def test_wait_returns_only_for_what_is_committed(proxy):
    proxy.hold("/model.bin")
    slow = tailcut.Checkpoints(proxy.url, keep=1, hedge_budget=0)
    save(slow, "step-1", b"slow")
    save(slow, "last", b"slow", overwrite=True)
    with tailcut.Checkpoints(proxy.url, "other", keep=1) as other:
        for name in ("step-2", "last"):
            with other.save(name, overwrite=True) as checkpoint:
                checkpoint.write("other.bin", b"")
    proxy.release()
    with pytest.raises(FileExistsError, match="saved later"):
        slow.wait()
    assert stored(proxy.url, "step-1") == {"model.bin": b"slow"}
    assert ("last", "staged") in states(slow)


def test_a_rank_finds_out_that_another_job_has_pruned_its_part(folder):
    with tailcut.Checkpoints(folder / "run", distributed=True) as checkpoints:
        save(checkpoints, "step-1", attempt="a", rank=0, world_size=2)
        eventually(lambda: checkpoints.pending == 0)
        with tailcut.Checkpoints(folder / "run", "other", keep=1) as other:
            save(other, "step-2")
        save(checkpoints, "step-3", rank=0, world_size=1)
        with pytest.raises(tailcut.Error, match="step-1 is not committed: its parts were deleted"):
            checkpoints.wait()


def test_saves_that_a_rank_never_finishes_do_not_pile_up(folder):
    first, second = (tailcut.Checkpoints(folder / "run", f"node-{n}", keep=1) for n in (0, 1))
    for step in range(12):
        for rank, checkpoints in [(1, second), (0, first)][step % 2 == 0 :]:
            with checkpoints.save(f"step-{step}", attempt="a", rank=rank, world_size=2) as draft:
                draft.write(f"rank-{rank}", b"")
            checkpoints.wait()
    left = {path.name for path in (folder / "run").glob("step-*")}
    assert left == {"step-8", "step-10", "step-11"}


def test_a_drafts_folder_may_hold_an_absolute_link_and_no_open_file(folder):
    with tailcut.Checkpoints(folder / "run", keep=1) as checkpoints:
        with checkpoints.save("step-1") as checkpoint:
            (checkpoint.folder / "model.ckpt").write_text("whole")
            (checkpoint.folder / "last.ckpt").symlink_to(checkpoint.folder / "model.ckpt")
        checkpoint = checkpoints.save("step-2")
        with open(checkpoint.folder / "model.ckpt", "w") as file:
            file.write("in its buffer")
            with pytest.raises(ValueError, match=r"model\.ckpt is still open"):
                checkpoint.stage()
    assert stored(folder / "run") == {"model.ckpt": b"whole", "last.ckpt": b"whole"}


def test_what_wraps_an_open_file_is_closed_before_it(folder):
    with tailcut.Checkpoints(folder / "run") as checkpoints, checkpoints.save("1") as checkpoint:
        text = io.TextIOWrapper(checkpoint.open("text"))
        packed = io.TextIOWrapper(gzip.GzipFile(fileobj=checkpoint.open("text.gz"), mode="wb"))
        archive = zipfile.ZipFile(checkpoint.open("text.zip"), "w")
        for write in (text.write, packed.write, partial(archive.writestr, "member")):
            write("whole")
    found = stored(folder / "run")
    assert found["text"] == gzip.decompress(found["text.gz"]) == b"whole"
    assert zipfile.ZipFile(io.BytesIO(found["text.zip"])).read("member") == b"whole"


def test_a_file_that_nothing_holds_costs_no_search_for_wrappers(folder, monkeypatch):
    monkeypatch.delattr("gc.get_referrers")
    with tailcut.Checkpoints(folder / "run") as checkpoints, checkpoints.save("1") as checkpoint:
        checkpoint.open("file").write(b"whole")
    assert stored(folder / "run") == {"file": b"whole"}


def test_a_restart_under_the_same_attempt_commits_only_its_own_shards(folder, start):
    def train(rank, run):
        shared = distributed.FileStore(str(folder / run), -1)
        distributed.init_process_group("fake", store=shared, rank=rank, world_size=2)
        with (
            tailcut.Checkpoints(folder / "run", distributed=True) as checkpoints,
            checkpoints.save("step-100", attempt="100") as checkpoint,
        ):
            checkpoint.write(f"rank-{rank}", run)

    start(train, 0, "first").result()
    start(train, 1, "second").result()
    assert names(folder / "run") == []
    start(train, 0, "second").result()
    assert stored(folder / "run") == {"rank-0": b"second", "rank-1": b"second"}


def test_ranks_that_each_overwrite_with_their_shard_are_told_of_distributed(folder, start):
    def train(rank):
        checkpoints = tailcut.Checkpoints(folder / "run")
        for _ in range(2 * (rank == 0)):
            save(checkpoints, "alone", overwrite=True)
            checkpoints.wait()
        try:
            save(checkpoints, "last", f"shard {rank}", overwrite=True)
            checkpoints.wait()
        except FileExistsError as error:
            return "distributed=True" in str(error)

    assert set(on_ranks(start, 2, train)) == {None, True}
    assert set(names(folder / "run")) == {"alone", "last"}


@pytest.mark.parametrize("spell", [Path, lambda url: Path(url).resolve(), os.path.normpath])
def test_a_url_that_a_path_has_folded_is_refused(store, spell):
    url = spell("https://me:hunter2@127.0.0.1:1/run")
    calls = [
        tailcut.Checkpoints,
        tailcut.Dataset,
        tailcut.fetch,
        ImageFolder,
        tailcut.Cache().evict,
    ]
    calls.append(lambda url: tailcut.Dataset(store.objects(2).url, mirror=url))
    for call in calls:
        with pytest.raises(ValueError, match="two slashes") as raised:
            call(url)
        assert "hunter2" not in str(raised.value)
    assert not Path("https:").exists()


def test_a_url_is_refused_where_only_a_path_will_do_and_its_password_is_never_shown(store):
    url, data = "https://me:hunter2@127.0.0.1:1/a", tailcut.Dataset(store.objects(2).url)
    for call in [
        lambda: tailcut.Cache(url),
        lambda: tailcut.Checkpoints("run", staging_dir=url),
        lambda: tailcut.Checkpoints("run").save("step").copy(url),
        lambda: data.save_manifest(url),
        lambda: Sampler(data, ledger=url),
        lambda: Sampler(data, replay=url),
        lambda: tailcut.Checkpoints("run", url),
        lambda: tailcut.Checkpoints("run", keep=url),
        lambda: tailcut.Checkpoints("run").fetch(url),
        lambda: tailcut.Cache(cache_size=url),
        lambda: tailcut.fetch("run", refresh=url),
        lambda: data[url],
    ]:
        with pytest.raises((ValueError, KeyError)) as raised:
            call()
        assert "hunter2" not in str(raised.value)
    assert not Path("https:").exists()


@pytest.mark.parametrize("key", ['{"private_key": "hunter2"}', "hunter2" * 99, "a/hunter2+b="])
def test_a_key_that_is_pasted_into_the_wrong_variable_is_in_no_pickle(folder, monkeypatch, key):
    (folder / "data").mkdir()
    (folder / "data/1").touch()
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "AZURE_FEDERATED_TOKEN_FILE", "AWS_PROFILE"):
        monkeypatch.setenv(name, key)
    monkeypatch.setenv("AWS_CONFIG_FILE", "/settings/aws")
    for thing in (tailcut.Dataset("data"), tailcut.Checkpoints("run"), tailcut.Cache()):
        assert b"hunter2" not in pickle.dumps(thing) and b"/settings/aws" in pickle.dumps(thing)


def test_a_name_with_an_escape_sequence_is_shown_escaped(folder):
    root = folder / "a\x1b[2J"
    (root / "b\x1b[2J").mkdir(parents=True)
    (root / "file").touch()
    shown = [repr(tailcut.Dataset(root)), repr(tailcut.Checkpoints(root))]
    with pytest.raises(FileNotFoundError) as raised:
        ImageFolder(root)
    for text in [*shown, str(raised.value)]:
        assert "\x1b" not in text
    assert all("[2J" in text for text in shown)


def test_a_later_job_clears_the_memory_that_a_killed_job_and_its_server_held(store, start):
    url = store.objects(8).url

    def job(name):
        data = tailcut.Dataset(url, cache_size=0)
        data._handle.ensure_shared_cache(None)
        Path(f"{name}.new").write_text(data._handle._cache.options.cache_dir)
        os.rename(f"{name}.new", name)
        signal.pause()

    jobs = [start(job, name) for name in ("killed", "alive")]
    eventually(lambda: Path("killed").exists() and Path("alive").exists())
    killed, alive = (Path(Path(name).read_text()) for name in ("killed", "alive"))
    for scratch in (killed, alive):
        server = command_json("status", "--cache-dir", scratch)["owner"]
        if scratch is killed:
            jobs[0].kill()
        os.kill(server, signal.SIGKILL)
        eventually(lambda: has_ended(server))  # noqa: B023
    assert killed.exists()
    start(lambda: len(tailcut.Dataset(url, cache_size=0))).result()
    assert (killed.exists(), alive.exists()) == (False, True)
