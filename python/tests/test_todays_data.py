"""A dataset is the store as it is when it is opened."""

import os

import pytest
import tailcut
from processes import PATIENCE, fork
from torch.utils.data import DataLoader


def test_a_change_is_seen_while_another_process_has_the_dataset_open(tmp_path, start):
    sample = tmp_path / "data" / "a"
    sample.parent.mkdir()
    sample.write_bytes(b"old")
    barrier = fork.Barrier(2)

    def holder():
        data = tailcut.Dataset(sample.parent)
        first = data[0]["data"]
        barrier.wait(PATIENCE)
        barrier.wait(PATIENCE)
        return first

    child = start(holder)
    barrier.wait(PATIENCE)
    opened = []
    for content in (b"new", b"newer"):
        sample.write_bytes(content)
        opened.append(tailcut.Dataset(sample.parent))
        assert opened[-1][0]["data"] == content
    barrier.wait(PATIENCE)
    assert child.result() == b"old"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_outlast_a_manifest_that_is_cut_short(tmp_path, context):
    folder, manifest = tmp_path.joinpath("data", *["d" * 200] * 3), tmp_path / "manifest"
    folder.mkdir(parents=True)
    for index in range(1500):
        (folder / f"{index:0200}").write_bytes(str(index).encode())
    tailcut.Dataset(tmp_path / "data").save_manifest(manifest)
    assert manifest.stat().st_size > 1 << 20

    data = tailcut.Dataset(manifest)
    os.truncate(manifest, 0)
    wanted = range(0, 1500, 100)
    loader = DataLoader(
        data, batch_size=None, sampler=wanted, num_workers=1, multiprocessing_context=context
    )
    assert [int(sample["data"]) for sample in loader] == list(wanted)
