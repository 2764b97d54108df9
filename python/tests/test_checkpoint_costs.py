"""What checkpoints cost in requests, and what a killed save leaves in the store."""

import os
import subprocess
import time

import pytest
import tailcut
from processes import COMMAND, eventually
from saving import elsewhere, save, states


def test_a_poll_of_wait_takes_few_requests_however_many_were_saved(proxy):
    ranks = [tailcut.Checkpoints(proxy.url, f"node-{it}", distributed=True) for it in range(2)]
    for step in range(30):
        for rank, checkpoints in list(enumerate(ranks))[: 1 if step == 29 else 2]:
            with checkpoints.save(f"step-{step}", attempt="a", rank=rank, world_size=2) as draft:
                draft.write(f"shard-{rank}", b"weights")
            eventually(lambda it=checkpoints: it.pending == 0)
    proxy.requests.clear()
    with pytest.raises(TimeoutError):
        ranks[0].wait(timeout=0)
    assert 0 < len(proxy.requests) <= 10
    proxy.requests.clear()
    assert ranks[1].latest() == "step-28"
    assert len(proxy.requests) <= 10


@pytest.mark.parametrize("flushes", [False, True])
def test_what_a_killed_save_had_uploaded_is_cleared_by_the_next_process(start, folder, flushes):
    def hang():
        draft = tailcut.Checkpoints("run", cache_size="256MiB").save("step-1")
        draft.write("finished.bin", os.urandom(9 << 20))
        draft.open("model.bin").write(os.urandom(20 << 20))
        time.sleep(600)

    child = start(hang)
    eventually(lambda: list(folder.glob("run/*/*/finished.bin")))
    eventually(lambda: len(list(folder.glob("run/*/_tailcut/*/upload-*"))) == 2)
    child.kill()
    assert elsewhere("run").latest() is None
    with tailcut.Checkpoints("other") as other:
        save(other, "step-1")
    assert list(folder.glob("run/*/*/finished.bin"))
    if flushes:
        subprocess.run([COMMAND, "checkpoint", "flush"], check=True)
        assert not (folder / "run/step-1").exists()
    else:
        with tailcut.Checkpoints("run"):
            eventually(lambda: not (folder / "run/step-1").exists())
    bundles = tailcut.Cache().status()["bundles"]
    assert [it["name"] for it in bundles if "other" not in it["name"]] == []


def test_a_rank_may_try_again_under_its_attempt_after_a_large_draft_was_given_up(proxy):
    part = {"attempt": "1", "job": "j", "world_size": 2}
    with tailcut.Checkpoints(proxy.url, cache_size="256MiB") as checkpoints:
        draft = checkpoints.save("step-1", rank=0, **part)
        draft.write("shard-0", os.urandom(20 << 20))
        draft.abandon()
        for rank in 0, 1:
            with checkpoints.save("step-1", rank=rank, **part) as draft:
                draft.write(f"shard-{rank}", b"weights")
        checkpoints.wait()
        assert checkpoints.latest() == "step-1"


def test_delete_and_a_manifest_in_a_store(proxy):
    with tailcut.Checkpoints(proxy.url) as checkpoints:
        for name in "step-1", "step-2":
            save(checkpoints, name)
        checkpoints.wait()
        checkpoints.delete("step-2")
        assert (states(checkpoints), checkpoints.latest()) == ([("step-1", "committed")], "step-1")
        with pytest.raises(FileNotFoundError, match="step-2"):
            checkpoints.delete("step-2")
    data = tailcut.Dataset(f"{proxy.url}/step-1", include="**/model.bin")
    data.save_manifest(f"{proxy.url}/files.manifest")
    assert len(tailcut.Dataset(f"{proxy.url}/files.manifest")) == 1
