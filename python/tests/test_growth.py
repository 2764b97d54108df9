"""Memory, threads and descriptors stay within bounds. Each case has a process to itself."""

import gc
import resource
import time
from itertools import islice

import tailcut
import torch
from loading import indices, loader_of, with_late
from processes import child_count, descriptors, eventually, private_bytes, threads
from store import key_of
from tailcut.torch import Sampler

# Threads that wait for the disk come and go with the load, up to this many.
POOL = 16


class Walk(torch.utils.data.Dataset):
    """Each item walks the whole index in strides shorter than a page, and reads a sample."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 12

    def __getitem__(self, item):
        before = private_bytes()
        assert all(self.data.key(i) == key_of(i) for i in range(item, len(self.data), 64))
        assert self.data[key_of(item * 1000)]["__index__"] == item * 1000
        return private_bytes() - before


def test_forked_workers_do_not_copy_the_index(store, folder):
    objects = store.objects(1_000_000)
    data = tailcut.Dataset(objects.url, keys=map(key_of, range(objects.count)))
    data.save_manifest(folder / "manifest")
    growth = [grown for [grown] in loader_of(Walk(data), batch_size=1, workers=4)]
    size = (folder / "manifest").stat().st_size
    # A worker's first item also pays for its threads and its connection.
    assert max(growth[:4]) < size / 2
    assert max(growth[4:]) < size / 10


def test_a_paused_consumer_holds_no_more_than_the_window(store, start):
    objects, window = store.objects(200, size=8 << 20), 64 << 20

    def paused():
        data = tailcut.Dataset(objects.url, cache_size="32MiB", format="files", hedge_budget=0)
        before = private_bytes()
        batches = iter(loader_of(data, Sampler(data, window_bytes=window, deadline="1h"), 1))
        next(batches)
        eventually(lambda: len(objects.reads()) >= 8)
        time.sleep(2)
        return private_bytes() - before

    assert start(paused).result() < 4 * window
    assert len(objects.reads()) <= 9


def test_500_datasets_come_and_go_within_256_descriptors(store, start, caplog):
    objects = store.objects(500)

    def churn():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for index in range(500):
            assert objects.is_right(tailcut.Dataset(objects.url, refresh="never")[index])
            if index == 0:
                gc.collect()
                baseline = descriptors(), threads()
        eventually(lambda: descriptors() <= baseline[0] and threads() <= baseline[1] + 2)
        return caplog.text

    assert start(churn).result() == ""


def test_50_warm_epochs_ask_the_store_for_nothing_and_leave_nothing_behind(store, start):
    objects = store.objects(64)
    data = with_late(objects, [])
    before = objects.reads()

    def epochs():
        sampler = Sampler(data)
        loader = loader_of(data, sampler, 8, workers=1)
        for epoch in range(50):
            sampler.set_epoch(epoch)
            served = indices(islice(loader, 2) if epoch % 2 else loader)
            assert len(set(served)) == (16 if epoch % 2 else 64)
            if epoch == 1:
                baseline = descriptors(), threads(), child_count()
        eventually(lambda: descriptors() <= baseline[0] and child_count() <= baseline[2])
        return threads() - baseline[1]

    assert start(epochs).result() <= POOL
    assert objects.reads() == before
