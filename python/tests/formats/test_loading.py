"""Shards through the command, and through a DataLoader with workers."""

import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import tailcut
import tailcut.torch
from comparing import command, noise
from references import read_all, read_parquet, read_webdataset, write_webdataset
from torch.utils.data import DataLoader


def write_tars(shards, counts, size):
    for shard, count in enumerate(counts):
        samples = [{"__key__": f"{n}", "jpg": noise(f"{shard} {n}", size)} for n in range(count)]
        write_webdataset(shards / f"{shard:02}.tar", samples)
    return read_all(shards, read_webdataset)


def write_tables(shards, counts, size):
    for shard, count in enumerate(counts):
        images = [{"bytes": noise(f"{shard} {n}", size), "path": f"{n}.jpg"} for n in range(count)]
        table = pyarrow.table({"image": images, "tags": [[n, shard] for n in range(count)]})
        path = shards / f"{shard:02}.parquet"
        pyarrow.parquet.write_table(table, path, row_group_size=25, write_statistics=False)
    return read_all(shards, read_parquet)


def test_the_command_lists_and_gets_what_webdataset_reads(shards, bucket):
    expected = write_tars(shards, [4, 5], 700)
    listed = command("ls", bucket.url(shards))
    assert listed.stdout.decode().splitlines() == [key for key, _ in expected]
    assert "webdataset" in listed.stderr.decode().lower()
    key, fields = expected[6]
    assert command("get", bucket.url(shards), key, "--field", "jpg").stdout == fields["jpg"]


def test_the_command_prints_binary_columns_raw_and_others_as_json(shards, bucket):
    _, fields = write_tables(shards, [30, 30], 700)[57]
    get = ("get", bucket.url(shards), "--index", 57, "--field")
    assert command(*get, "image.bytes").stdout == fields["image"]["bytes"]
    assert json.loads(command(*get, "tags").stdout) == fields["tags"]


@pytest.mark.parametrize("write", [write_tars, write_tables])
def test_an_epoch_after_warm_serves_every_sample_without_the_store(shards, bucket, folder, write):
    expected = write(shards, [30, 41], 700)
    warmed = command("warm", bucket.url(shards), "--hedge-budget", 0, "--json")
    assert json.loads(warmed.stdout)["resident"] == 71
    bucket.take_reads()
    command("epoch", bucket.url(shards), "--samples", folder / "served")
    served = [json.loads(line)["key"] for line in (folder / "served").read_text().splitlines()]
    assert sorted(served) == sorted(key for key, _ in expected)
    assert bucket.take_reads() == []


def serve(data, expected, **options):
    """Checks each sample of an epoch through two workers, and returns their indices."""
    # Without `epochs`, reads for the next epoch would be counted in this one.
    sampler = tailcut.torch.Sampler(
        data, seed=1, epochs=1, on_late="swap", deadline="1h", **options
    )
    order = []
    for batch in DataLoader(data, 16, sampler=sampler, num_workers=2, collate_fn=list):
        for sample in batch:
            order.append(sample.pop("__index__"))
            assert (sample.pop("__key__"), sample) == expected[order[-1]]
    return order


@pytest.mark.parametrize("shuffle", ["full", "blocks", "none"])
def test_no_worker_stops_early_at_an_empty_shard(shards, bucket, shuffle):
    expected = write_tars(shards, [0, 40, 0, 23, 0], 100)
    order = serve(tailcut.Dataset(bucket.url(shards)), expected, shuffle=shuffle)
    assert sorted(order) == list(range(len(expected)))


def from_manifest(bucket, shards, folder, cache_size):
    """With an empty cache, and with no hedges to blur the count of reads."""
    indexed = tailcut.Dataset(bucket.url(shards), folder / "indexing", 0, hedge_budget=0)
    indexed.save_manifest(folder / "manifest")
    data = tailcut.Dataset(folder / "manifest", cache_size=cache_size, hedge_budget=0)
    bucket.take_reads()
    return data


def fetched_over_stored(bucket, shards):
    fetched = Counter()
    for read in bucket.take_reads():
        fetched[bucket.root / read.key] += read.size
    return {path.name: fetched[path] / path.stat().st_size for path in shards.iterdir()}


@pytest.mark.parametrize(
    ("write", "options", "cache_size"),
    [
        (write_tables, {"shuffle": "full"}, "256MiB"),
        (write_tables, {"shuffle": "blocks"}, "256MiB"),
        (write_tables, {"shuffle": "blocks", "span": 100}, "4MiB"),
        (write_tars, {"shuffle": "blocks", "span": 100}, "4MiB"),
    ],
    ids=["parquet-full", "parquet-blocks", "parquet-blocks-small-cache", "tar-blocks-small-cache"],
)
def test_workers_fetch_each_block_about_once(shards, bucket, folder, write, options, cache_size):
    expected = write(shards, [100] * 10, 20_000)
    order = serve(from_manifest(bucket, shards, folder, cache_size), expected, **options)
    assert order != sorted(order) == list(range(len(expected)))
    shares = fetched_over_stored(bucket, shards)
    assert 0.85 < sum(shares.values()) / len(shares) <= 1.1, shares


def test_ranks_of_a_block_shuffle_read_mostly_their_own_shards(shards, bucket, folder):
    expected = write_tables(shards, [100] * 8, 5000)
    served = []
    for rank in range(2):
        data = from_manifest(bucket, shards, folder, 0)
        served += serve(data, expected, shuffle="blocks", rank=rank, num_replicas=2)
        assert sum(share > 0 for share in fetched_over_stored(bucket, shards).values()) <= 5
    assert sorted(served) == list(range(len(expected)))
