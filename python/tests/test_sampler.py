"""The sampler under a stock DataLoader."""

import json
import multiprocessing
import os
import pickle
import resource
import tempfile
import threading
import time
from itertools import accumulate, islice
from pathlib import Path

import pytest
import tailcut
import torch
from loading import SHORT, indices, loader_of, planned, releasing, wait_until_resident, with_late
from processes import command_json, eventually
from store import key_of
from tailcut.torch import Sampler
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [2, 10, 12])
def test_without_a_shuffle_it_shards_as_distributed_sampler_does(store, count, drop_last):
    data = tailcut.Dataset(store.objects(count).url)
    for rank in range(4):
        ours = Sampler(data, 4, rank, False, 0, drop_last)
        theirs = DistributedSampler(data, 4, rank, False, 0, drop_last)
        assert isinstance(ours, DistributedSampler)
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))
        assert (ours.rank, ours.num_replicas, ours.total_size) == (rank, 4, theirs.total_size)


def test_the_order_is_the_commands(store, folder, monkeypatch):
    objects = store.objects(50)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    options = ["--seed", 7, "--epoch", 3, "--on-late", "wait", "--samples", folder / "served"]
    command_json("epoch", objects.url, *options)
    lines = (folder / "served").read_text().splitlines()
    sampler = Sampler(tailcut.Dataset(objects.url), seed=7)
    sampler.set_epoch(3)
    assert list(sampler) == [json.loads(line)["index"] for line in lines]
    assert (len(sampler), sampler.stats()["hits"]) == (25, 25)


def test_persistent_workers_follow_set_epoch(store):
    data = with_late(store.objects(40), [])

    def orders(persistent):
        sampler = Sampler(data, seed=1)
        loader = loader_of(data, sampler, workers=2, persistent_workers=persistent)
        return [(sampler.set_epoch(epoch), indices(loader))[1] for epoch in range(3)]

    kept = orders(persistent=True)
    assert kept == orders(persistent=False)
    assert len(set(map(tuple, kept))) == 3
    assert all(sorted(order) == list(range(40)) for order in kept)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_sample_is_overtaken_and_a_ledger_replays_that(store, folder, workers):
    objects = store.objects(80)
    plan = planned(objects)
    data = with_late(objects, [plan[1]])
    sampler = Sampler(data, deadline=SHORT, ledger=folder / "ledger-{rank}")
    served = indices(releasing(objects, loader_of(data, sampler, workers=workers), after=5))
    assert served.index(plan[1]) >= 20
    assert [index for index in served if index != plan[1]] == plan[:1] + plan[2:]
    assert (len(served), sampler.stats()["swapped"], sampler.stats()["replaced"]) == (80, 1, 0)
    assert list(Sampler(data, replay=folder / "ledger-0")) == served


def test_a_sample_that_stays_late_is_replaced_within_the_allowance(store):
    objects = store.objects(100)
    data = with_late(objects, [5, 6])
    sampler = Sampler(data, deadline=SHORT, max_replace="2%", batch_size=4)
    batches = list(loader_of(data, sampler, workers=2))
    assert set(indices(batches)) == set(range(100)) - {5, 6}
    assert all(len(set(indices([batch]))) == 4 for batch in batches)
    assert all(objects.is_right(sample) for batch in batches for sample in batch)
    assert (len(batches), sampler.stats()["replaced"]) == (25, 2)


def test_beyond_the_allowance_the_worker_waits_and_finished_batches_are_not_held_up(store):
    objects = store.objects(100)
    data = with_late(objects, [5, 6])
    sampler = Sampler(data, deadline=SHORT, max_replace="1%")
    served = indices(releasing(objects, loader_of(data, sampler, workers=2), after=24))
    assert (sorted(served), sampler.stats()["replaced"]) == (list(range(100)), 0)


def test_a_missing_sample_is_an_error_and_is_never_replaced(store):
    data = tailcut.Dataset(store.objects(20, refused={7: 404}).url)
    with pytest.raises(FileNotFoundError, match=key_of(7)):
        list(loader_of(data, Sampler(data, max_replace=1, deadline="1h"), workers=1))


def test_ranks_yield_the_same_count_when_only_one_has_late_samples(store, start):
    objects = store.objects(101)
    late = planned(objects, num_replicas=3, rank=1)[2:5]
    data = with_late(objects, late)

    def rank(rank):
        sampler = Sampler(data, 3, rank, deadline=SHORT, max_replace="10%")
        loader = loader_of(data, sampler, workers=2)
        return [len(batch) for batch in loader], len(loader), sampler.stats()["replaced"]

    results = [child.result() for child in [start(rank, number) for number in range(3)]]
    assert results == [([4] * 8 + [2], 9, replaced) for replaced in (0, 3, 0)]


def test_evaluation_counts_each_sample_once(store):
    objects = store.objects(10, slow=[1], slow_seconds=0.5)
    data = tailcut.Dataset(objects.url)
    for rank in (1, 0, 2, 3):
        sampler = Sampler(data, 4, rank, shuffle=False, eval=True, deadline=SHORT, max_replace=1)
        assert indices(loader_of(data, sampler)) == list(range(rank, 10, 4))
        assert len(sampler) == sampler.stats()["samples"] == len(range(rank, 10, 4))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_first_batches_do_not_wait_for_those_that_are_drawn_ahead(store, steps, persistent):
    objects = store.objects(62)
    plan = planned(objects)
    data = with_late(objects, plan[4 * steps :])
    sampler = Sampler(data, deadline="1h", epochs=1)
    loader = loader_of(data, sampler, workers=2, persistent_workers=persistent)
    assert indices(islice(loader, steps)) == plan[: 4 * steps]
    state, resumed = sampler.state_dict(), Sampler(data, deadline="1h")
    assert indices(releasing(objects, loader, after=steps)) == plan
    resumed.load_state_dict(state)
    assert indices(loader_of(data, resumed)) == plan[4 * steps :]


def test_a_long_first_step_is_no_wait_for_the_store(store):
    objects = store.objects(40)
    absent = tailcut.Dataset(f"{objects.url}-absent", keys=list(map(key_of, range(40))))
    plan = list(Sampler(tailcut.Mix({"slow": absent})))
    mix = tailcut.Mix({"slow": (data := with_late(objects, plan[4:]))})
    sampler = Sampler(mix, on_late="swap", deadline="1h")
    batches = iter(loader_of(mix, sampler, workers=2))
    served = indices([next(batches)])
    objects.release()
    wait_until_resident(data, 40)
    time.sleep(1.5)
    assert served + indices(batches) == plan
    assert sampler.stats()["sources"]["slow"]["wait_seconds"] < 1.5


def test_workers_begin_on_what_arrives_while_the_first_batch_is_being_made(store):
    objects = store.objects(40)
    plan, second_began = planned(objects), multiprocessing.Event()
    data = with_late(objects, plan[4:])

    def transform(sample):
        if sample["__index__"] == plan[0]:
            assert second_began.wait(60)
        elif sample["__index__"] == plan[4]:
            second_began.set()
        return sample

    data.transform = transform
    batches = iter(loader_of(data, Sampler(data, deadline="1h"), workers=2))
    threading.Timer(0.1, objects.release).start()
    assert indices(batches) == plan


@pytest.mark.parametrize("workers", [0, 2])
def test_what_was_prefetched_stays_in_a_full_cache_until_a_worker_has_read_it(store, workers):
    objects = store.objects(600, size=32 << 10)
    # In a process of its own, so that none of its reads reaches the store later.
    assert command_json("warm", objects.url, "--cache-size", "8MiB")["full"]
    data = tailcut.Dataset(objects.url, cache_size="8MiB", hedge_budget=0)
    before = objects.reads()
    sampler = Sampler(data, on_late="swap", deadline="1h", epochs=1)
    assert sorted(indices(loader_of(data, sampler, 8, workers))) == list(range(600))
    reads = objects.reads() - before
    assert len(reads) > 300
    assert max(reads.values()) == 1


def test_what_the_last_pass_handed_over_is_not_gone_when_a_worker_comes_for_it(store):
    objects = store.objects(600, size=32 << 10)
    data = tailcut.Dataset(objects.url, cache_size="8MiB", hedge_budget=0)
    data.__getitems__(range(300))
    sampler = Sampler(data, shuffle=False, lookahead=0, epochs=1)

    def own_reads(_):
        return data.copies()[0]["reads"]

    for _ in range(2):
        reads = list(DataLoader(data, 8, sampler=sampler, num_workers=1, collate_fn=own_reads))
    assert reads[-1] == reads[-20]


def test_the_disk_starts_on_the_hits_that_workers_will_read(store):
    def bytes_read():
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512

    objects = store.objects(200, size=64 << 10)
    # The usual folder is in memory.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache:
        data = tailcut.Dataset(objects.url, cache)
        data.__getitems__(range(200))
        for segment in Path(cache).glob("data/*.segment"):
            with segment.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before, drawn = bytes_read(), iter(Sampler(data, lookahead=0))
        next(drawn)
        eventually(lambda: bytes_read() - before > 150 * (64 << 10))


def test_without_a_disk_cache_workers_are_fed_through_memory(store, start, cache_dir):
    objects = store.objects(200, size=4096)

    def job():
        data = tailcut.Dataset(objects.url, cache_size=0, hedge_budget=0)
        sampler = Sampler(data, deadline="1h", epochs=1)
        served = indices(loader_of(data, sampler, workers=2))
        return served, data._handle._cache.options.cache_dir

    served, scratch = start(job).result()
    assert sorted(served) == list(range(200))
    assert objects.reads() == dict.fromkeys(range(200), 1)
    assert not cache_dir.exists()
    eventually(lambda: not (cache_dir / scratch).exists())


def test_without_a_disk_cache_or_a_sampler_workers_read_for_themselves(store, cache_dir):
    data = tailcut.Dataset(store.objects(20).url, cache_size=0)
    assert indices(loader_of(data, workers=2)) == list(range(20))
    assert not cache_dir.exists()


def test_another_samplers_order_is_read_ahead_and_swapped(store):
    objects = store.objects(30)

    def weighted():
        return WeightedRandomSampler(range(30), 60, generator=torch.Generator().manual_seed(1))

    reference = weighted()
    first, second = list(reference), list(reference)
    data = with_late(objects, first[:1])
    sampler = Sampler(data, order=weighted(), deadline=SHORT)
    served = indices(releasing(objects, loader_of(data, sampler), after=3))
    assert first[0] not in served[:12]
    assert (sorted(served), len(sampler)) == (sorted(first), 60)
    wait_until_resident(data, 30)
    sampler.set_epoch(1)
    assert list(sampler) == second


def test_set_epoch_reaches_the_other_sampler(store):
    data = with_late(store.objects(20), [])
    inner = DistributedSampler(data, 2, 1)
    sampler = Sampler(data, order=inner)
    sampler.set_epoch(4)
    assert (inner.epoch, list(sampler)) == (4, list(inner))


def test_a_stand_in_never_comes_from_the_held_out_split(store):
    objects = store.objects(200)
    split = random_split(range(200), [20, 180], torch.Generator().manual_seed(0))[0].indices
    data = with_late(objects, split[:4])
    train, _ = random_split(data, [20, 180], torch.Generator().manual_seed(0))
    nested = Subset(train, torch.arange(16))
    for subset, allowed in [(train, split[4:]), (nested, split[4:16])]:
        sampler = Sampler(subset, deadline=SHORT, max_replace=1)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            served = indices(loader_of(subset, sampler))
            assert (set(served), len(served)) == (set(allowed), len(subset))
            assert sampler.stats()["replaced"] == 4


def test_a_stand_in_can_be_kept_to_the_late_samples_class(store):
    data = with_late(store.objects(100), [3, 13, 24])
    labels = torch.arange(100) % 10
    sampler = Sampler(data, deadline=SHORT, max_replace=1, replace_within_class=True, labels=labels)
    assert labels[list(sampler)].bincount().tolist() == [10] * 10
    assert sampler.stats()["replaced"] == 3


def test_labels_stay_right_in_a_dataset_class_of_the_users(store):
    class Labelled(torch.utils.data.Dataset):
        def __init__(self, data):
            self.data = data

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.data[index]["__key__"], index

    labelled = Labelled(with_late(store.objects(20), [3]))
    [pairs] = loader_of(labelled, Sampler(labelled, deadline=SHORT, max_replace=1), 20)
    assert all(key == key_of(label) != key_of(3) for key, label in pairs)


def test_a_pass_that_was_left_does_not_disturb_the_next(store):
    objects = store.objects(30)
    sampler = Sampler(with_late(objects, []))
    left = iter(sampler)
    begun = list(islice(left, 5))
    assert list(sampler)[:5] == begun
    assert list(pickle.loads(pickle.dumps(sampler))) == planned(objects)


def test_wrong_arguments_are_refused_at_once(store):
    data = tailcut.Dataset(store.objects(4).url)
    wrong = [{"num_replicas": 2, "rank": 2}, {"num_replicas": 2}, {"on_late": "skip"}, {"seed": -1}]
    for options in [*wrong, {"shuffle": "some"}, {"max_replace": 2}, {"labels": [0]}]:
        with pytest.raises(ValueError):
            Sampler(data, **options)
    for name in ("max_replace", "exchange", "deadline", "window", "window_bytes"):
        with pytest.raises(ValueError, match=f"{name}='200%'"):
            Sampler(data, **{name: "200%"})
    with pytest.raises(TypeError, match=r"cannot tell which samples"):
        Sampler([1, 2, 3])
    with pytest.raises(ValueError, match="order"):
        list(Sampler(data, order=[4]))


def test_an_order_without_a_length_is_drawn_anew_each_epoch(store):
    class Rotating:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield from (self.epoch, self.epoch + 1)

    sampler = Sampler(tailcut.Dataset(store.objects(8).url), order=Rotating(), on_late="wait")
    for epoch in (0, 3):
        sampler.set_epoch(epoch)
        assert list(iter(sampler)) == [epoch, epoch + 1]


def test_a_subclass_with_its_own_length_is_loaded_but_not_sampled(store):
    class Twice(tailcut.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return super().__getitem__(index % 8)

    data = Twice(store.objects(8).url)
    assert [sample["__index__"] for sample in data.__getitems__([1, 15])] == [1, 7]
    with pytest.raises(TypeError, match="a length of its own"):
        Sampler(data)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_class_that_hangs_comes_back_in_no_lump(store, workers):
    objects = store.objects(2000)
    plan, hung = planned(objects), range(200)
    data = with_late(objects, hung)
    sampler = Sampler(data, deadline=SHORT)
    served = indices(releasing(objects, loader_of(data, sampler, 20, workers), after=20))
    places = [plan.index(index) for index in served]
    displaced = [place < most for place, most in zip(places, accumulate(places, max), strict=True)]
    assert sorted(served) == list(range(2000)) and sampler.stats()["swapped"] > 30
    assert max(sum(displaced[at : at + 256]) for at in range(2000)) <= 16


def test_at_the_limit_a_late_sample_is_yielded_in_its_own_place(store):
    objects = store.objects(2000)
    late = [index for index in planned(objects) if index < 200]
    served = list(Sampler(with_late(objects, late), deadline=SHORT))
    assert sorted(served) == list(range(2000))
    assert max(sum(index < 200 for index in served[at : at + 64]) for at in range(2000)) <= 20
