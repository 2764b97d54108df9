"""Outages and crowded links under a DataLoader."""

import threading
import time
from itertools import islice

import pytest
import tailcut
from loading import indices, loader_of, planned
from processes import eventually
from tailcut.torch import Sampler


@pytest.mark.parametrize("cache_size", ["200MiB", "16MiB"])
def test_workers_are_served_from_the_lead_while_the_store_is_down(store, cache_size):
    objects = store.objects(40_000, 4096)
    plan = planned(objects)
    data = tailcut.Dataset(objects.url, cache_size=cache_size, timeout="20s", hedge_budget=0)
    sampler = Sampler(data, on_late="wait", window=128)
    batches = iter(loader_of(data, sampler, batch_size=16, workers=2))
    served = indices(islice(batches, 320))
    ahead = set(plan[5120:5600])
    eventually(lambda: ahead <= objects.reads().keys())
    objects.set(outage=(time.monotonic() + 1, float("inf")))
    time.sleep(1)
    served += indices(islice(batches, 30))
    assert served == plan[:5600]


def test_workers_wait_for_a_store_that_is_down_when_the_epoch_begins(store):
    objects = store.objects(200)
    data = tailcut.Dataset(objects.url)
    objects.set(outage=(0, time.monotonic() + 14))
    served = indices(loader_of(data, Sampler(data), workers=2))
    assert sorted(served) == list(range(200))


def test_an_index_that_no_worker_reads_does_not_end_reading_ahead(store):
    objects = store.objects(6000, 4096)
    data = tailcut.Dataset(objects.url, cache_size="4MiB", hedge_budget=0)
    sampler = iter(Sampler(data, on_late="wait", window=64, lookahead=0))
    for nth, index in enumerate(islice(sampler, 5000)):
        if nth != 1500:
            assert objects.is_right(data[index])
    eventually(lambda: len(objects.reads()) > 5020)
    assert sum(objects.reads().values()) < 5200


def test_a_second_dataset_is_served_while_the_first_fills_the_link(store):
    objects = store.objects(20_000, 100_000, link=5e6)
    keys = [f"{index:08}" for index in range(20_000)]
    first, second = (tailcut.Dataset(objects.url, keys=keys[nth::2]) for nth in range(2))
    stop = threading.Event()

    def consume():
        for _ in loader_of(first, Sampler(first)):
            if stop.is_set():
                return

    greedy = threading.Thread(target=consume)
    greedy.start()
    try:
        eventually(lambda: len(objects.reads()) > 100)
        before = objects.reads().keys()
        assert len(indices(islice(loader_of(second, Sampler(second)), 25))) == 100
        meanwhile = [index for index in objects.reads().keys() - before if index % 2 == 0]
    finally:
        stop.set()
        greedy.join()
    assert 10 < len(meanwhile) < 1000


def test_stats_have_the_lead_and_lookahead_takes_a_time(store):
    data = tailcut.Dataset(store.objects(40).url)
    sampler = Sampler(data, lookahead="10m", epochs=1)
    data.warm()
    assert len(indices(loader_of(data, sampler))) == 40
    assert sampler.stats()["lead_seconds"] >= 600
    for wrong in ("soon", -1, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="lookahead"):
            list(Sampler(data, lookahead=wrong))
    with pytest.raises(TypeError, match="lookahead"):
        Sampler(data, lookahead=[1])
