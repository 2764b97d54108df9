"""A shard that is cut short or damaged is an error, never a shorter dataset."""

import gzip
import json
import math
import os
import re

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import tailcut
import zstandard
from comparing import command, noise
from processes import eventually
from references import (
    HASHES,
    MDSWriter,
    write_arrow,
    write_ffrecord,
    write_tfrecord,
    write_webdataset,
)
from valkey_server import PASSWORD, valkey, values_in

PAYLOADS = [noise(n, 3001) for n in range(21)]
TABLE = pyarrow.table({"data": PAYLOADS})


def tar(path):
    write_webdataset(path, [{"__key__": str(n), "bin": data} for n, data in enumerate(PAYLOADS)])


def lines(compress):
    text = "".join(json.dumps({"text": data.hex()}) + "\n" for data in PAYLOADS)
    return lambda path: path.write_bytes(compress(text.encode()))


def mds(path):
    out = path.with_suffix("")
    with MDSWriter(out=str(out), columns={"data": "bytes"}) as writer:
        for data in PAYLOADS:
            writer.write({"data": data})
    (out / "shard.00000.mds").rename(path)


WRITERS = {
    "tar": tar,
    "tar.gz": tar,
    "tfrecord": lambda path: write_tfrecord(path, PAYLOADS),
    "ffr": lambda path: write_ffrecord(path, PAYLOADS),
    "jsonl": lines(bytes),
    "jsonl.gz": lines(gzip.compress),
    "jsonl.zst": lines(zstandard.ZstdCompressor(write_checksum=True).compress),
    "npy": lambda path: numpy.save(path, numpy.array([list(data) for data in PAYLOADS], "uint8")),
    "mds": mds,
    "arrow": lambda path: write_arrow(path, TABLE, "file", 4),
    "arrows": lambda path: write_arrow(path, TABLE, "stream", 4),
    "parquet": lambda path: pyarrow.parquet.write_table(
        TABLE, path, row_group_size=4, write_page_checksum=True, write_statistics=False
    ),
}


def second_of_two(shards, ending):
    for name in ("good", "hurt"):
        WRITERS[ending](shards / f"{name}.{ending}")
    return shards / f"hurt.{ending}"


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def flip_unnoticed(path, was):
    """The store's version stays the same."""
    flip(path, was.st_size * 5 // 8)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def offset_in(message, path):
    assert path.name in message
    found = re.search(r"(?:offset|byte) (\d+)", message)
    assert found, message
    return int(found[1])


@pytest.mark.parametrize("share", [0.0005, 0.4, 0.8])
@pytest.mark.parametrize("ending", WRITERS)
def test_a_cut_shard_does_not_open_and_is_named_with_an_offset(shards, bucket, ending, share):
    path = second_of_two(shards, ending)
    whole = path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(tailcut.Error) as raised:
        tailcut.Dataset(bucket.url(shards))
    assert offset_in(str(raised.value), path) <= 2 * len(whole)


@pytest.mark.parametrize(
    "ending", ["tar.gz", "tfrecord", "ffr", "jsonl.gz", "jsonl.zst", "parquet"]
)
def test_a_changed_bit_under_a_checksum_is_named_with_an_offset(shards, bucket, ending):
    path = second_of_two(shards, ending)
    flip(path, path.stat().st_size // 2)
    with pytest.raises(tailcut.Error) as raised:
        list(tailcut.Dataset(bucket.url(shards)))
    offset_in(str(raised.value), path)


def test_a_damaged_tar_header_is_reported_at_its_own_offset(shards, bucket):
    path = second_of_two(shards, "tar")
    header = path.read_bytes().index(b"7.bin\0")
    flip(path, header)
    with pytest.raises(tailcut.Error) as raised:
        tailcut.Dataset(bucket.url(shards))
    assert offset_in(str(raised.value), path) == header


def test_a_token_file_cut_within_a_token_is_named_with_an_offset(shards, bucket):
    path = shards / "train.bin"
    path.write_bytes(bytes(1001))
    with pytest.raises(tailcut.Error) as raised:
        tailcut.Dataset(bucket.url(shards), dtype="uint16", sequence_length=8)
    assert offset_in(str(raised.value), path) in (1000, 1001)


def test_the_command_lists_nothing_of_a_dataset_with_a_cut_shard(shards, bucket):
    path = second_of_two(shards, "tfrecord")
    path.write_bytes(path.read_bytes()[:-1])
    done = command("ls", bucket.url(shards), status=1)
    assert done.stdout == b""
    assert offset_in(done.stderr.decode(), path) <= path.stat().st_size


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    "ending", ["tar.gz", "tfrecord", "ffr", "jsonl.gz", "jsonl.zst", "parquet"]
)
def test_nothing_of_a_damaged_shard_is_served_or_kept(shards, bucket, folder, ending, indexed):
    path = second_of_two(shards, ending)
    was, url, manifest = path.stat(), bucket.url(shards), folder / "data.manifest"
    elsewhere = tailcut.Dataset(url, cache_dir=folder / "elsewhere")
    elsewhere.save_manifest(manifest)
    whole = list(elsewhere)

    flip_unnoticed(path, was)
    errors = []
    try:
        data = tailcut.Dataset(manifest if indexed else url)
    except tailcut.Error as error:
        errors.append(error)
    else:
        for sample in whole:
            try:
                assert data[sample["__key__"]] == sample
            except tailcut.Error as error:
                assert sample["__key__"] in str(error)
                errors.append(error)
    assert errors
    flip_unnoticed(path, was)
    assert list(tailcut.Dataset(manifest)) == whole


def hashed_mds(shards, algorithm, compression=None):
    options = {"columns": {"data": "bytes"}, "hashes": [algorithm], "compression": compression}
    with MDSWriter(out=str(shards / "part"), **options) as writer:
        for data in PAYLOADS:
            writer.write({"data": data})
    return next((shards / "part").glob("shard.*"))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_mds_shard_must_match_its_hash(shards, bucket, folder, compression):
    path = hashed_mds(shards, "sha1", compression)
    was, url = path.stat(), bucket.url(shards)
    tailcut.Dataset(url, cache_dir=folder / "elsewhere").save_manifest(folder / "data.manifest")
    flip_unnoticed(path, was)
    with pytest.raises(tailcut.Error, match="its sha1 in index"):
        tailcut.Dataset(url)
    with pytest.raises(tailcut.Error, match=f"{path.name}#"):
        list(tailcut.Dataset(folder / "data.manifest"))


@pytest.mark.parametrize("algorithm", HASHES)
def test_every_hash_that_mosaic_writes_is_checked(shards, algorithm):
    path = hashed_mds(shards, algorithm)
    assert [sample["data"] for sample in tailcut.Dataset(shards, cache_size=0)] == PAYLOADS
    flip(path, -1)
    with pytest.raises(tailcut.Error, match=algorithm):
        tailcut.Dataset(shards, cache_size=0)


def test_a_value_that_python_cannot_hold_is_named_with_its_key(shards):
    days = pyarrow.array([0, 2**30], pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"day": days}), shards / "a.parquet")
    with pytest.raises(ValueError, match=r'"day" of "a.parquet#1"'):
        list(tailcut.Dataset(shards))


def test_a_damaged_copy_in_the_group_gives_no_row(shards, bucket, folder, monkeypatch):
    path = second_of_two(shards, "jsonl.gz")
    was, manifest = path.stat(), folder / "data.manifest"
    elsewhere = tailcut.Dataset(bucket.url(shards), cache_dir=folder / "elsewhere")
    elsewhere.save_manifest(manifest)
    whole = list(elsewhere)
    monkeypatch.setenv("TAILCUT_GROUP_PASSWORD", PASSWORD)
    with valkey(folder) as (group, _):
        options = {"group": f"redis://{group}", "hedge_budget": 0}
        flip_unnoticed(path, was)
        first = tailcut.Dataset(manifest, cache_dir=folder / "first", **options)
        with pytest.raises(tailcut.Error):
            first[-1]
        eventually(lambda: values_in(group) == math.ceil(was.st_size / (16 << 10)))
        flip_unnoticed(path, was)
        assert list(tailcut.Dataset(manifest, **options)) == whole
