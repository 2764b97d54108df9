"""Checkpoints and caches on FUSE mounts of buckets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tailcut
from processes import eventually
from saving import save, states, stored


@pytest.fixture(params=["mountpoint-s3", "gcsfuse", "unknown"])
def mount(request, folder):
    behind, point = folder / "behind", folder / request.param
    for path in behind, point:
        path.mkdir()
    program = Path(__file__).with_name("bucket_mount.py")
    with subprocess.Popen([sys.executable, program, behind, point, request.param]) as server:
        try:
            eventually(lambda: os.path.ismount(point) or server.poll() is not None)
            assert os.path.ismount(point), "FUSE cannot be used here"
            yield point
        finally:
            subprocess.run(["fusermount", "-uz", point], check=False)
            server.kill()


def test_checkpoints_go_to_a_mount_that_has_few_calls(mount, folder):
    weights = os.urandom(20 << 20)
    with tailcut.Checkpoints(mount / "run", keep=2, cache_size="256MiB") as checkpoints:
        for name in "step-1", "step-2", "step-3", "step-3":
            save(checkpoints, name, weights if name == "step-3" else b"small", overwrite=True)
            checkpoints.wait()
        checkpoints.delete("step-2")
        assert states(checkpoints) == [("step-3", "committed")]
    assert stored(mount / "run") == stored(folder / "behind/run") == {"model.bin": weights}
    assert not list((folder / "behind").rglob("*.part"))


def test_such_a_mount_does_not_pass_for_a_local_disk(mount, caplog):
    with pytest.raises(OSError, match="network file system"):
        tailcut.Cache(mount / "cache").status()
    if mount.name == "unknown":
        tailcut.Checkpoints("run", staging_dir=mount / "staging").close()
        eventually(lambda: "each save waits" in caplog.text)
    else:
        with pytest.raises(ValueError, match="mount of a bucket"):
            tailcut.Checkpoints("run", staging_dir=mount / "staging")
