"""Ranks mean one dataset, divide it as the job needs, and resume from one checkpoint."""

import json
import os
import pty
import subprocess
import sys
import time
from functools import partial
from itertools import islice

import pytest
import tailcut.torch
import torch
import torch.distributed.checkpoint as dcp
from loading import SHORT, planned, with_late
from ranks import BATCH, COUNT, flat, in_step, is_whole, late_on_every_rank, numbers
from tailcut.torch import Sampler, _agreement
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader


def weighted(seed=1):
    return WeightedRandomSampler(range(1, 31), 45, generator=torch.Generator().manual_seed(seed))


def test_a_batch_script_reads_all_of_the_data(store, monkeypatch):
    data = numbers(store.objects(8))
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert is_whole(Sampler(data), count=8)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert len(Sampler(data)) == 2


def test_the_terminal_of_a_step_with_several_tasks_is_refused(store):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000"}
    command = [sys.executable, "-m", "tailcut", "epoch", store.objects(8).url]
    ours, theirs = pty.openpty()
    done = subprocess.run(command, stdin=theirs, capture_output=True, env={**os.environ, **step})
    os.close(ours), os.close(theirs)
    assert (done.returncode, b"WORLD_SIZE=1" in done.stderr) == (2, True)


def test_ranks_that_disagree_find_out(store, job, monkeypatch):
    more, fewer = numbers(store.objects(1001, 8)), numbers(store.objects(1000, 8))
    data = numbers(store.objects(30))

    def rank(join):
        rank, messages = join(), []
        monkeypatch.setattr(_agreement, "_TIMEOUT", 0.2)
        for make in [
            lambda: Sampler([more, fewer][rank]),
            lambda: Sampler(data, seed=7 + rank),
            lambda: Sampler(Subset(data, range(rank, 20 + rank))),
            lambda: Sampler(data, seed=1, drop_last=rank == 0),
            lambda: Sampler(data, order=weighted(rank), shard_order=True),
            lambda: Sampler(Subset(data, range(10)), shuffle=rank == 0),
        ]:
            sampler = make()
            torch.distributed.barrier()
            with pytest.raises(ValueError, match=f"rank {rank} and rank {1 - rank}") as raised:
                for _ in sampler:
                    # As a training step would, however busy the machine is.
                    time.sleep(0.2)
            messages.append(str(raised.value))
            torch.distributed.barrier()
        return messages

    for counts, seeds, subsets, options, orders, shuffles in job(rank):
        assert "shuffle='none'" in shuffles
        assert "1,001" in counts and "1,000" in counts
        assert "seeds" in seeds and "7" in seeds and "8" in seeds
        assert "not the same ones" in subsets
        assert "drop_last=True" in options
        assert "shard_order=True" in orders


def test_ranks_with_shares_of_the_scripts_choosing_are_compared(store, job, monkeypatch):
    datasets = [numbers(store.objects(count)) for count in (8, 9, 10, 11)]
    objects = store.objects(12)

    def rank(join):
        rank = join()
        monkeypatch.setattr(_agreement, "_TIMEOUT", 0)
        all_first = Sampler(numbers(objects), 4, 0)
        # Each pair of ranks divides data of its own.
        in_step(Sampler(datasets[rank // 2], 2, rank % 2))
        torch.distributed.barrier()
        with pytest.raises(ValueError, match="samples, so their shares would overlap"):
            in_step(Sampler(datasets[2 + rank // 2], 2, rank // 2))
        # Or a rank's next pass could replace its post before a slower one has read it.
        torch.distributed.barrier()
        if rank == 0:
            return in_step(all_first)
        with pytest.raises(ValueError, match="rank=1 of num_replicas=4"):
            in_step(all_first)

    job(rank, 4)


def test_ranks_that_rightly_differ_raise_no_alarm(store, job, monkeypatch):
    train, test, other = (numbers(store.objects(count)) for count in (20, 10, 12))

    def rank(join):
        rank = join()
        monkeypatch.setattr(_agreement, "_TIMEOUT", 0.2)
        samplers = [Sampler(data) for data in [train, test][:: 1 if rank else -1]]
        served = [index for sampler in samplers for index in sampler]
        own = [train, other][rank]
        assert is_whole(Sampler(own, num_replicas=1, seed=rank), count=len(own))
        assert sorted(Sampler(own, order=range(5 + rank), seed=rank)) == list(range(5 + rank))
        if rank == 0:
            assert list(Sampler(other, shuffle=False)) == list(range(0, 12, 2))
        for epoch in range(3):
            assert len(list(Sampler(train, seed=1 + epoch))) == 10
        return served

    first, second = job(rank)
    assert sorted(first + second) == sorted([*range(20), *range(10)])


def test_a_restart_is_not_compared_with_the_start_before_it(store, job, start, folder):
    def run(rank, data):
        shared = torch.distributed.FileStore(str(folder / "surviving"), -1)
        name = torch.distributed.PrefixStore(f"gloo-{len(data)}", shared)
        torch.distributed.init_process_group("gloo", store=name, rank=rank, world_size=2)
        # Only gloo's own keys are new.
        torch.distributed.distributed_c10d._get_default_store = lambda: shared
        served = list(Sampler(data))
        torch.distributed.barrier()
        return served

    for count in (20, 22):
        data = numbers(store.objects(count))
        ranks = [start(run, rank, data) for rank in (0, 1)]
        assert is_whole(*(rank.result() for rank in ranks), count=count)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"eval": True}])
def test_shard_order_deals_one_order_out_by_stride(store, options):
    data, whole = with_late(store.objects(30), []), list(weighted())
    dealt = whole[:44] if "drop_last" in options else whole if options else whole + whole[:1]
    for rank in (0, 1):
        sampler = Sampler(data, 2, rank, order=weighted(), shard_order=True, **options)
        assert (len(sampler), list(sampler)) == (len(dealt[rank::2]), dealt[rank::2])
    with pytest.raises(ValueError, match="order="):
        Sampler(data, shard_order=True)


def test_a_dealt_order_resumes_on_another_world_size(store):
    data, served, states = with_late(store.objects(30), []), [], []
    for rank in range(2):
        sampler = Sampler(data, 2, rank, order=weighted(), shard_order=True)
        served += islice(sampler, 6)
        states.append(sampler.state_dict())
    for rank in range(3):
        sampler = Sampler(data, 3, rank, order=weighted(seed=2), shard_order=True)
        sampler.load_state_dict(states)
        served += sampler
    assert sorted(served) == sorted(weighted())


def test_ranks_with_one_order_keep_to_it_and_are_warned_once(store, job, caplog):
    objects, order = store.objects(30), list(weighted())
    data = with_late(objects, order[:1])
    objects.set(held=[], slow=order[:1], slow_seconds=1)

    def rank(join):
        rank = join()
        sampler = Sampler(data, order=weighted(), deadline=SHORT)
        served = list(sampler)
        list(sampler)
        list(Sampler(data, order=weighted(seed=rank)))
        list(Sampler(data, order=DistributedSampler(data)))
        return served, caplog.text.count("shard_order=True")

    assert job(rank) == [(order, 1)] * 2


def test_passes_with_no_set_epoch_repeat_with_one_warning(store, caplog):
    data = with_late(store.objects(12), [])
    sampler, plain = Sampler(data), Sampler(data, shuffle=False)
    next(iter(sampler))
    for _ in range(2):
        list(sampler), list(plain)
        sampler.set_epoch(0)
    assert "set_epoch" not in caplog.text
    assert list(sampler) == list(sampler) == list(sampler)
    assert caplog.text.count("set_epoch") == 1


def test_passes_that_are_cut_short_warn_too_but_a_look_at_a_batch_does_not(store, caplog):
    data = with_late(store.objects(20), [])
    loader = DataLoader(data, 4, sampler=Sampler(data), collate_fn=list)
    for steps in (1, 1, 2):
        list(islice(loader, steps))
    assert "set_epoch" not in caplog.text
    next(iter(loader))
    assert "set_epoch" in caplog.text


def test_a_class_that_its_loader_would_bypass_is_refused(store):
    class Forwarding:
        def __init__(self, data):
            self.data = data

        def __getattr__(self, name):
            return getattr(self.data, name)

        def __getitem__(self, index):
            return -self.data[index]

    data = numbers(store.objects(4))
    loader = DataLoader(Forwarding(data), 4, sampler=Sampler(data, shuffle=False))
    with pytest.raises(TypeError, match="__getitems__ = None"):
        list(loader)
    Forwarding.__getitems__ = None
    assert flat(loader) == [0, -1, -2, -3]


def test_a_look_at_a_batch_before_the_group_is_up_does_not_fix_the_rank(store, job):
    data = with_late(store.objects(20), [])

    def rank(join):
        sampler = Sampler(data)
        next(iter(sampler))
        join()
        return list(sampler)

    assert is_whole(*job(rank), count=20)


def load_as_a_dict(sampler, path):
    state = {"data": sampler.state_dict()}
    dcp.load(state, checkpoint_id=path)
    sampler.load_state_dict(state["data"])


def test_dcp_keeps_every_ranks_place(store, job, folder):
    objects = store.objects(COUNT)
    data, late = late_on_every_rank(objects, epoch=3)
    cases = [(DataLoader, 0), (DataLoader, 1), (StatefulDataLoader, 1)]

    def made(kind, workers):
        sampler = Sampler(data, deadline=SHORT)
        loader = kind(data, BATCH, sampler=sampler, num_workers=workers)
        return sampler, loader, {"data": sampler if kind is DataLoader else loader}

    def save(join):
        join()
        served = []
        for case, (kind, workers) in enumerate(cases):
            sampler, loader, state = made(kind, workers)
            sampler.set_epoch(3)
            served.append(flat(islice(loader, 3)))
            dcp.save(state, checkpoint_id=folder / f"case-{case}")
        return served

    def resume(join, cases):
        join()
        served = []
        for case, (kind, workers) in enumerate(cases):
            sampler, loader, state = made(kind, workers)
            dcp.load(state, checkpoint_id=folder / f"case-{case}")
            sampler.set_epoch(3)
            served.append(flat(loader))
        sampler, loader, _ = made(DataLoader, 0)
        load_as_a_dict(sampler, folder / "case-0")
        assert sorted(flat(loader)) == sorted(served[0])
        return served

    before = job(save)
    assert not set(late) & {index for rank in before for case in rank for index in case}
    objects.release()
    for parts in zip(*before, *job(partial(resume, cases=cases)), strict=True):
        assert is_whole(*parts)
    for size in (1, 4):
        after = job(partial(resume, cases=cases[:1]), size)
        assert is_whole(*(rank[0] for rank in before + after))


def test_a_dcp_checkpoint_with_no_key_for_each_rank_still_loads(store, job, folder):
    objects = store.objects(20)
    data = with_late(objects, [])

    def rank(join):
        join()
        sampler = Sampler(data, on_late="wait")
        first = list(islice(sampler, 3))
        state = {key: it for key, it in sampler.state_dict().items() if "-of-" not in key}
        dcp.save({"data": state}, checkpoint_id=folder / "old")
        sampler, other = Sampler(data, on_late="wait"), Sampler(data, on_late="wait")
        dcp.load({"data": sampler}, checkpoint_id=folder / "old")
        load_as_a_dict(other, folder / "old")
        rest = list(sampler)
        assert list(other) == rest
        return first + rest

    assert job(rank) == [planned(objects, num_replicas=2, rank=number) for number in (0, 1)]


def test_a_sampler_resumes_through_tailcuts_own_dcp_storage(store, job, folder):
    data = with_late(store.objects(20), [])

    def rank(join):
        join()
        sampler, checkpoints = Sampler(data), tailcut.Checkpoints(folder / "run", distributed=True)
        first, writer = list(islice(sampler, 3)), tailcut.torch.StorageWriter(checkpoints, "step-3")
        dcp.save({"sampler": sampler}, storage_writer=writer)
        checkpoints.wait()
        sampler = Sampler(data)
        dcp.load({"sampler": sampler}, storage_reader=tailcut.torch.StorageReader(checkpoints))
        return first + list(sampler)

    assert is_whole(*job(rank), count=20)


def test_rank_zero_may_save_alone_and_the_others_then_refuse_its_place(store, job, folder):
    data = with_late(store.objects(20), [])

    def rank(join):
        rank, sampler = join(), Sampler(data)
        list(islice(sampler, 3))
        if rank == 0:
            (folder / "state").write_text(json.dumps(sampler.state_dict()))
            dcp.save({"sampler": sampler}, checkpoint_id=folder / "alone", no_dist=True)
        torch.distributed.barrier()
        if rank == 1:
            with pytest.raises(ValueError, match="each rank's state"):
                sampler.load_state_dict(json.loads((folder / "state").read_text()))

    job(rank)
