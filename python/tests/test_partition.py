"""Nodes that each keep a share of the data."""

import json

import pytest
import tailcut
from loading import indices, loader_of
from processes import command_json
from tailcut.torch import Sampler
from torch.utils.data import Subset


def test_a_node_keeps_its_share_while_foreign_samples_pass_to_its_workers(store):
    objects = store.objects(3200, size=16 << 10)
    data = tailcut.Dataset(objects.url, cache_size=960 * (16 << 10), hedge_budget=0)
    warmed = data.warm(rank=1, world_size=4)
    assert (warmed["samples"], warmed["resident"], warmed["fetched"]) == (800, 800, 800)
    sampler = Sampler(data, 4, 1, seed=7, partition="node", on_late="wait")
    loader = loader_of(data, sampler, workers=1, persistent_workers=True)
    for epoch in range(1, 5):
        sampler.set_epoch(epoch)
        assert len(set(indices(loader))) == 800
        assert sampler.stats()["hits"] >= 680


def test_the_partition_is_the_commands_and_follows_torchrun(store, folder, monkeypatch):
    objects = store.objects(60)
    job = ["--rank", 3, "--world-size", 6, "--ranks-per-node", 2, "--partition", "node"]
    options = ["--exchange", "30%", "--epoch", 2, "--on-late", "wait", "--samples", folder / "out"]
    command_json("epoch", objects.url, *job, *options)
    for name, value in {"RANK": 3, "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    sampler = Sampler(
        tailcut.Dataset(objects.url), partition="node", exchange="30%", on_late="wait"
    )
    sampler.set_epoch(2)
    lines = (folder / "out").read_text().splitlines()
    assert list(sampler) == [json.loads(line)["index"] for line in lines]


def test_a_sampler_warms_its_share_of_a_subset(store):
    subset = Subset(tailcut.Dataset(store.objects(60).url), range(0, 60, 2))
    sampler = Sampler(subset, 3, 2, partition="node")
    assert sampler.warm(check=True)["resident"] == 0
    assert (sampler.warm()["resident"], len(list(sampler)), sampler.stats()["hits"]) == (10, 10, 10)


def test_what_cannot_go_with_a_partition_is_refused(store):
    data = tailcut.Dataset(store.objects(4).url)
    for options in [{"order": [1]}, {"shuffle": "blocks"}, {"exchange": 2}, {"ranks_per_node": 3}]:
        with pytest.raises(ValueError, match=next(iter(options)).replace("_", " ")):
            Sampler(data, 4, 0, partition="node", **options)
    with pytest.raises(ValueError, match="go together"):
        data.warm(rank=0)
