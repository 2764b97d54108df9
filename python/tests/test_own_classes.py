"""Selections, nests of datasets and batches of one's own."""

import random
from itertools import chain, islice
from operator import itemgetter

import numpy as np
import pytest
import tailcut
import torch
from loading import SHORT, indices, loader_of, release_and_cache, releasing, with_late
from processes import eventually
from tailcut.torch import BatchSampler, Sampler
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, StackDataset, Subset


class Mapped(torch.utils.data.Dataset):
    def __init__(self, data, mapping):
        self.data, self.mapping = data, mapping

    def __len__(self):
        return len(self.mapping)

    def __getitem__(self, index):
        return self.data[self.mapping[index]]


def test_a_selection_keeps_its_order_and_repeats(store):
    objects = store.objects(20)
    data = tailcut.Dataset(objects.url, transform=itemgetter("__index__"))
    chosen = data.select([7, data.key(3), 7, -1])
    assert list(chosen) == chosen[:] == [7, 3, 7, 19]
    assert list(chosen.select(np.array([3, 1])).keys()) == [data.key(19), data.key(3)]
    assert (chosen.index(data.key(3)), data.key(4) in chosen) == (1, False)
    assert chosen.warm()["resident"] == chosen.warm()["samples"]
    assert set(objects.reads()) == {3, 7, 19}
    for wrong, error in [([20], IndexError), ("abc", TypeError), ([1, float("nan")], TypeError)]:
        with pytest.raises(error):
            data.select(wrong)


def test_a_loop_over_a_dataset_reads_ahead_and_a_slice_is_a_list(store):
    objects = store.objects(200)
    data = tailcut.Dataset(objects.url)
    samples = iter(data)
    assert objects.is_right(next(samples))
    eventually(lambda: len(objects.reads()) > 16)
    assert indices([samples]) == list(range(1, 200))
    assert (indices([data[:2]]), indices([data[:-3:-1]]), data[5:5]) == ([0, 1], [199, 198], [])


def test_a_list_of_shards_is_opened_in_its_order(folder, bucket):
    for name in ("a/0", "b/0", "b/1"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.jsonl").write_text(f'"{name}"\n')
    for root in (folder, "s3://bucket"):
        data = tailcut.Dataset([f"{root}/b/{{1,0}}.jsonl", f"{root}/a/0.jsonl"])
        assert [sample["data"] for sample in data] == [b'"b/1"', b'"b/0"', b'"a/0"']
    with pytest.raises(ValueError, match="several buckets"):
        tailcut.Dataset(["s3://bucket/a/0.jsonl", "s3://other/a/0.jsonl"])


def test_a_sampler_reads_just_what_any_nest_of_two_datasets_holds(store):
    stores, draw = [store.objects(400), store.objects(400)], random.Random(0)
    a, b = (tailcut.Dataset(it.url, transform=itemgetter("__index__")) for it in stores)
    chosen = [draw.choices(range(400), k=30) for _ in range(3)]
    stack = StackDataset(x=a.select(chosen[0]), y=Subset(b, chosen[1]), label=list(range(30)))
    nest = Subset(ConcatDataset([stack, b.select(chosen[2])]), range(10, 50))
    shares = [list(Sampler(nest, 2, rank, on_late="swap")) for rank in range(2)]
    assert sorted(chain(*shares)) == list(range(40))
    wanted = [set(chosen[0][10:]), {*chosen[1][10:], *chosen[2][:20]}]
    assert [set(it.reads()) for it in stores] == wanted
    before = [it.reads() for it in stores]
    assert nest[0] == {"x": chosen[0][10], "y": chosen[1][10], "label": 10}
    assert len([nest[index] for index in range(40)]) == 40
    assert [it.reads() for it in stores] == before


@pytest.mark.parametrize("on_late", ["swap", "replace"])
def test_an_item_with_one_late_file_moves_or_is_replaced_whole(store, on_late):
    objects = store.objects(200)
    data = with_late(objects, [103])
    pairs = StackDataset(data.select(range(100)), data.select(range(100, 200)))
    options = {"max_replace": 0.05} if on_late == "replace" else {}
    sampler = Sampler(pairs, order=range(100), on_late=on_late, deadline=SHORT, **options)
    batches = releasing(objects, loader_of(pairs, sampler), after=10 if on_late == "swap" else 25)
    served = [(a["__index__"], b["__index__"]) for batch in batches for a, b in batch]
    assert all(b == a + 100 for a, b in served)
    assert (3, 103) not in served[:40]
    counts = len(served), len(set(served)), sampler.stats()["replaced"]
    assert counts == ((100, 100, 0) if on_late == "swap" else (100, 99, 1))


def test_late_batches_move_whole_and_resume_exactly(store):
    objects, draw = store.objects(120), random.Random(0)
    cuts = [0, *sorted(draw.sample(range(1, 120), 29)), 120]
    batches = [list(range(*cuts[nth : nth + 2])) for nth in range(30)]
    data = with_late(objects, batches[1][-1:])

    def loader():
        sampler = BatchSampler(data, batches, deadline=SHORT)
        return DataLoader(data, batch_sampler=sampler, collate_fn=list, num_workers=1)

    first, second = loader(), loader()
    assert len(first) == 30
    drawn = iter(first)
    served = [indices([batch]) for batch in islice(drawn, 6)]
    assert served == [batches[0], *batches[2:7]]
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict())
    release_and_cache(objects, data)
    del drawn
    assert sorted(served + [indices([batch]) for batch in second]) == batches


def test_a_jobs_batches_are_dealt_out_and_drawn_anew_each_epoch(store):
    data = tailcut.Dataset(store.objects(48).url)

    def batches():
        order = RandomSampler(data, generator=torch.Generator().manual_seed(7))
        return torch.utils.data.BatchSampler(order, 4, False)

    for rank in range(2):
        options = {"num_replicas": 2, "rank": rank, "shard_order": True, "on_late": "wait"}
        ours, theirs = BatchSampler(data, batches(), **options), batches()
        for epoch in range(2):
            ours.set_epoch(epoch)
            assert list(ours) == list(theirs)[rank::2]


@pytest.mark.parametrize(
    ("mapping", "selects", "warnings"),
    [(range(64), False, 0), (range(63, -1, -1), False, 1), (range(63, -1, -1), True, 0)],
)
def test_a_class_that_maps_its_indices_is_told_to_select(store, caplog, mapping, selects, warnings):
    own = Mapped(tailcut.Dataset(store.objects(64).url), mapping)
    sampler = Sampler(own.data.select(mapping) if selects else own, on_late="wait")
    assert sorted(indices(loader_of(own, sampler))) == list(range(64))
    assert sum("Mapped" in it and "data.select(" in it for it in caplog.messages) == warnings


def test_a_dataset_that_cannot_be_seen_through_is_refused_with_the_way_out(store):
    data = tailcut.Dataset(store.objects(8).url)
    for opaque in (Mapped(data, [1, 2]), ConcatDataset([data, [1, 2]]), range(8)):
        with pytest.raises(TypeError, match=r"data\.select\(keys\)"):
            Sampler(opaque)
