"""What checkpoints cost in requests, and what a killed save leaves in the store."""

import os
import time

import pytest
import tailcut
from processes import eventually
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


def test_what_a_killed_save_had_uploaded_is_cleared_by_the_next_process(start, folder):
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
    with tailcut.Checkpoints("run"):
        eventually(lambda: not (folder / "run/step-1").exists())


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
