"""A torchrun job of two nodes, with a real Valkey server as its group and MinIO as its mirror."""

import os
import pickle
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import cluster_rank
import pytest
import tailcut
from cluster_rank import BATCH, EPOCHS
from minio_server import free_port, minio
from processes import PATIENCE, command_json, eventually
from valkey_server import PASSWORD, valkey, values_in

NODES = 2
SAMPLES = 192


@contextmanager
def job(url, folder, settings):
    """Each node's torchrun, with one rank and a cache folder of its own."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", NODES]
    torchrun += ["--nproc-per-node", 1, "--local-addr", "127.0.0.1"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with ExitStack() as stack:
        nodes = []
        for node in range(NODES):
            command = [*torchrun, "--node-rank", node, cluster_rank.__file__, url]
            variables = os.environ | settings | {"TAILCUT_CACHE_DIR": str(folder / f"node-{node}")}
            nodes.append(subprocess.Popen(list(map(str, command)), cwd=folder, env=variables))
            stack.enter_context(nodes[-1])
            # A kill would leave its rank behind.
            stack.callback(nodes[-1].terminate)
        yield nodes


def told(folder, name, nodes):
    """What each rank wrote under this name, once all have."""
    paths = [folder / f"{name}-{rank}" for rank in range(NODES)]

    def is_written():
        assert not any(node.poll() for node in nodes), "a node failed"
        return all(path.exists() for path in paths)

    eventually(is_written, 2 * PATIENCE)
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.mark.timeout(5 * PATIENCE)
def test_two_nodes_outlive_their_group_and_their_mirror(store, folder, monkeypatch):
    objects = store.objects(SAMPLES)
    with valkey(folder) as (address, group), minio(folder / "minio") as (port, mirror):
        settings = {
            "TAILCUT_GROUP": f"redis://:{PASSWORD}@{address}",
            "TAILCUT_MIRROR": f"s3://bucket/copy,env=SITE,endpoint=http://127.0.0.1:{port}",
        }
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(f"SITE_{name}", os.environ[name])
        assert command_json("mirror", objects.url, settings["TAILCUT_MIRROR"])["copied"] == SAMPLES
        # The job's nodes have no sample in common in an epoch, so a third reads half for them.
        third = tailcut.Dataset(
            objects.url, cache_size=0, group=settings["TAILCUT_GROUP"], hedge_budget=0
        )
        third.__getitems__(range(0, SAMPLES, 2))
        eventually(lambda: values_in(address) == SAMPLES // 2)
        # Until the kill the primary answers no read, so the other half has to be the mirror's.
        objects.hold(range(SAMPLES))

        with job(objects.url, folder, settings) as nodes:
            for rank in told(folder, "paused", nodes):
                primary, copy = rank["copies"]
                assert rank["stats"]["group_hits"] > 0
                assert copy["reads"] > primary["reads"] == 0
            for server in (group, mirror):
                assert server.poll() is None
                server.kill()
                server.wait()
            objects.release()
            (folder / "go").touch()
            ranks = told(folder, "ended", nodes)
            assert [node.wait(PATIENCE) for node in nodes] == [0] * NODES

    for epoch in range(EPOCHS):
        served = [sample for rank in ranks for sample in rank["served"][epoch]]
        assert sorted(sample["__index__"] for sample in served) == list(range(SAMPLES))
        assert all(map(objects.is_right, served))
    for node, rank in enumerate(ranks):
        assert rank["copies"][0]["reads"] > 0
        assert any((folder / f"node-{node}").iterdir())

    report = command_json("report", folder / "ledgers", "--html", folder / "report.html")
    steps = EPOCHS * SAMPLES // (NODES * BATCH)
    assert (report["ranks"], report["missing_ranks"], report["damaged_lines"]) == (NODES, [], 0)
    assert [rank["rank"] for rank in report["by_rank"]] == list(range(NODES))
    assert (report["steps"], report["compute_marked"]) == (steps, True)
    assert (report["reads"]["failed"], report["replacements"]["replaced"]) == (0, 0)
    assert "2 ranks" in (folder / "report.html").read_text()


def test_the_ranks_of_torchrun_index_a_folder_together(tmp_path):
    (tmp_path / "train").mkdir()
    for shard in range(6):
        (tmp_path / "train" / f"{shard}.jsonl").write_text(f'{{"shard": {shard}}}\n' * 10)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    index = ["-m", "tailcut", "index", "train", "-o", "train.manifest", "--cache-dir", "cache"]
    done = subprocess.run([*torchrun, *index], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "have not come" not in done.stderr, done.stderr
    together = tailcut.Dataset(tmp_path / "train.manifest", cache_size=0)
    assert together[:] == tailcut.Dataset(tmp_path / "train", cache_size=0)[:]
    assert sorted(os.listdir(tmp_path)) == ["cache", "train", "train.manifest"]
