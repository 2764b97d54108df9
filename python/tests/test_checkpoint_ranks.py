"""Checkpoints of several ranks, with and without `torch.distributed.checkpoint`."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import tailcut
import torch
import torch._dynamo  # Or each rank would spend seconds on importing it.
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from minio_server import free_port
from processes import COMMAND, eventually, has_ended, run
from saving import elsewhere, files, on_ranks, process_group, start_ranks, states, stored
from tailcut.torch import StorageReader, StorageWriter
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHT = torch.arange(64 * 8.0).view(64, 8)


def save_part(checkpoints, name, text="part", **options):
    with checkpoints.save(name, **options) as checkpoint:
        checkpoint.write(f"rank-{distributed.get_rank()}", text)
    return checkpoint.attempt


def commit_from_outside(store, name):
    """By a process that is not in the group."""
    Path("model.bin").write_text(name)
    done = run(COMMAND, "checkpoint", "put", store, name, "model.bin")
    assert done.returncode == 0, done.stderr


def test_wait_returns_once_every_rank_has_delivered_its_part(proxy, start):
    def train(rank):
        checkpoints = tailcut.Checkpoints(proxy.url, distributed=True, keep=2)
        attempts = [save_part(checkpoints, "last", "first")]
        if rank == 0:
            eventually(lambda: checkpoints.pending == 0)
            with pytest.raises(TimeoutError, match="another rank's is not"):
                checkpoints.wait(timeout=1)
            Path("timed-out").touch()
        checkpoints.wait()
        assert checkpoints.latest() == "last"
        assert files(checkpoints.fetch(rank=rank)) == {f"rank-{rank}": b"first"}
        distributed.barrier()

        if rank == 0:
            save_part(checkpoints, "last", "lonely", overwrite=True)
            with pytest.raises(tailcut.Error, match="rank 1 gave up"):
                checkpoints.wait()
        else:
            with pytest.raises(KeyError), checkpoints.save("last", overwrite=True):
                raise KeyError
        # A wait must not look for those that are pruned or replaced by the time that it is called.
        for name in ("1", "2", "3", "last", "last"):
            attempts.append(save_part(checkpoints, name, "second", overwrite=True))
        eventually(lambda: checkpoints.pending == 0)
        distributed.barrier()
        checkpoints.wait()
        assert states(checkpoints) == [(name, "committed") for name in ("2", "3", "last")]
        return attempts

    proxy.hold("/rank-1")
    ranks = start_ranks(start, 2, train)
    eventually(Path("timed-out").exists)
    proxy.release()
    assert ranks[0].result() == ranks[1].result()
    assert stored(proxy.url) == {"rank-0": b"second", "rank-1": b"second"}


def test_a_rank_that_retries_alone_never_mixes_two_steps(folder, start):
    def train(rank):
        checkpoints = tailcut.Checkpoints(folder / "run", distributed=True)
        if rank == 1:
            with pytest.raises(KeyError), checkpoints.save("last"):
                raise KeyError
        save_part(checkpoints, "last", "step 1")
        distributed.barrier()
        if rank == 0:
            with pytest.raises(tailcut.Error, match="failed on some ranks only"):
                save_part(checkpoints, "last", "step 2", overwrite=True)
        with pytest.raises(tailcut.Error, match="gave up"):
            checkpoints.wait()
        save_part(checkpoints, "last", "step 3", attempt="3")
        checkpoints.wait()
        return files(checkpoints.fetch("last"))

    assert on_ranks(start, 2, train) == [{"rank-0": b"step 3", "rank-1": b"step 3"}] * 2


@pytest.mark.parametrize("every_rank_saves", [False, True])
def test_all_ranks_get_the_same_latest_and_one_may_ask_alone(folder, start, every_rank_saves):
    def train(rank):
        checkpoints = tailcut.Checkpoints(folder / "run", distributed=every_rank_saves)
        seen = []
        # A checkpoint commits after one rank has asked, and before the other even waits.
        for turn in range(2):
            if rank == turn:
                checkpoints.wait()
                seen.append(checkpoints.latest())
                commit_from_outside(checkpoints.store, f"outside-{turn}")
            distributed.barrier()
        seen.append(checkpoints.latest())
        distributed.barrier()
        if rank == 0:
            assert [checkpoints.latest() for _ in range(3)] == ["outside-1"] * 3
        if rank == 0 or every_rank_saves:
            save_part(checkpoints, "step-1")
            checkpoints.wait()
            assert checkpoints.latest() == "step-1"
        distributed.barrier()
        return [*seen, checkpoints.latest(), len(files(checkpoints.fetch()))]

    expected = [None, "outside-1", "step-1", 1 + every_rank_saves]
    assert on_ranks(start, 2, train) == [expected] * 2


def test_restarted_ranks_take_nothing_from_the_store_that_torchrun_keeps(folder, start):
    def train(rank, name):
        shared = distributed.FileStore(str(folder / "group"), -1)
        distributed.init_process_group("fake", store=shared, rank=rank, world_size=2)
        checkpoints = tailcut.Checkpoints(folder / "run", distributed=True)
        return checkpoints.latest(), save_part(checkpoints, "last", name, overwrite=True)

    first = [start(train, rank, "first").result() for rank in (0, 1)]
    second = [start(train, rank, "second").result() for rank in (1, 0)]
    assert first[0] == first[1] and second[0] == second[1]
    assert (first[0][0], second[0][0]) == (None, "last")
    assert stored(folder / "run") == {"rank-0": b"second", "rank-1": b"second"}


def test_a_dead_rank_holds_up_neither_a_wait_nor_the_exit(folder, start):
    def train(rank):
        with process_group(rank, 2, port):
            checkpoints = tailcut.Checkpoints(folder / "run", distributed=True)
            distributed.barrier()
            if rank == 0:
                eventually(Path("ready").exists)
                os.kill(os.getpid(), signal.SIGKILL)
            distributed.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=1))
            Path("ready").touch()
            eventually(Path("dead").exists)
            save_part(checkpoints, "step-1")
            with pytest.raises(TimeoutError, match="another rank"):
                checkpoints.wait()
            save_part(checkpoints, "step-2")
            return checkpoints.latest()

    port = free_port()
    dead, alive = start(train, 0), start(train, 1)
    eventually(lambda: has_ended(dead.pid))
    Path("dead").touch()
    assert alive.result() is None
    assert len(list((folder / "run").glob("step-*/*/rank-1"))) == 2


def sharded(tensor):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    return distribute_tensor(tensor.clone(), mesh, [Shard(0)])


def test_dcp_saves_on_two_ranks_and_each_fetches_only_what_it_reads(proxy, start):
    def train(_):
        checkpoints = tailcut.Checkpoints(proxy.url)
        dcp.save({"weight": sharded(WEIGHT)}, storage_writer=StorageWriter(checkpoints, "step-1"))
        checkpoints.wait()
        assert checkpoints.latest() == "step-1"

    def resume(_):
        state = {"weight": sharded(torch.zeros_like(WEIGHT))}
        dcp.load(
            state, storage_reader=StorageReader(tailcut.Checkpoints(proxy.url, hedge_budget=0))
        )
        return state["weight"].full_tensor().equal(WEIGHT)

    on_ranks(start, 2, train)
    assert on_ranks(start, 2, resume) == [True] * 2
    assert [proxy.answered("GET", f"/__{rank}_0.distcp") for rank in (0, 1)] == [1, 1]
    assert on_ranks(start, 3, resume) == [True] * 3


def test_dcp_saves_in_the_background_and_pytorch_alone_can_read_it(folder, start):
    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if distributed.get_rank() == 0:
                raise KeyError
            return super().resolve_data(item)

    def train(rank):
        checkpoints = tailcut.Checkpoints(folder / "run", distributed=True)
        many = {f"layer-{number}": sharded(WEIGHT + number) for number in range(10)}
        writer = StorageWriter(checkpoints, "async", single_file_per_rank=False, thread_count=2)
        saved = dcp.async_save({**many, "step": 7}, storage_writer=writer)
        many["layer-0"].zero_()
        saved.result()

        # The second of these uses the plan that was made for the first.
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        writer = StorageWriter(checkpoints, "unused", overwrite=True)
        for step in range(2):
            state = {"weight": sharded(WEIGHT + step)}
            dcp.save(state, storage_writer=writer, planner=planner, checkpoint_id="last")
        writer = StorageWriter(checkpoints, "apart")
        dcp.save({"own": WEIGHT + rank}, storage_writer=writer, use_collectives=False)
        checkpoints.wait()
        own = {"own": torch.zeros_like(WEIGHT)}
        dcp.load(own, storage_reader=StorageReader(checkpoints, "apart"))
        assert own["own"].equal(WEIGHT + rank)

        with pytest.raises(dcp.CheckpointException):
            writer = StorageWriter(checkpoints, "failed", thread_count=2)
            dcp.save(state, storage_writer=writer, planner=Failing())
        checkpoints.close()

    on_ranks(start, 2, train)
    with elsewhere(folder / "run") as checkpoints:
        attempts = {it.name: it.attempt for it in checkpoints.list()}
        assert set(attempts) == {"async", "last", "apart"}
        state = {**{f"layer-{n}": torch.zeros_like(WEIGHT) for n in range(10)}, "step": 0}
        dcp.load(state, storage_reader=StorageReader(checkpoints, "async"))
        assert state["step"] == 7
        assert all(state[f"layer-{n}"].equal(WEIGHT + n) for n in range(10))
        with pytest.raises(dcp.CheckpointException, match="no committed checkpoint failed"):
            dcp.load(state, storage_reader=StorageReader(checkpoints, "failed"))

    state = {"weight": torch.zeros_like(WEIGHT)}
    dcp.load(state, storage_reader=dcp.FileSystemReader(folder / "run/last" / attempts["last"]))
    assert state["weight"].equal(WEIGHT + 1)
