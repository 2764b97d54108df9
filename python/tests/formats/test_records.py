"""TFRecord, FFRecord, JSON Lines, NumPy and token files."""

import bz2
import gzip
import json

import numpy
import pyarrow.json
import pytest
import zstandard
from comparing import noise, rows
from references import read_all, read_tfrecord, write_ffrecord, write_tfrecord


def payloads(shard, count=25):
    return [noise(f"{shard} {n}", n**3) for n in range(count)]


def test_tfrecords_match_the_reference_reader(shards, check):
    for shard in range(3):
        write_tfrecord(shards / f"{shard}.tfrecord", payloads(shard))
    check(read_all(shards, read_tfrecord))


@pytest.mark.parametrize("name", ["a.tfrecord.gz", "a.tfrecord", "train-00000-of-00001"])
def test_a_gzip_tfrecord_is_read_whatever_its_name(shards, check, name):
    path = shards / name
    write_tfrecord(path, payloads(0))
    path.write_bytes(gzip.compress(path.read_bytes()))
    check(read_tfrecord(path, "gzip"))


def test_an_empty_file_among_tfrecords_holds_no_samples(shards, check):
    for shard, count in enumerate([0, 4, 0, 6, 0]):
        write_tfrecord(shards / f"{shard}.tfrecord", payloads(shard, count))
    check(read_all(shards, read_tfrecord))


def test_ffrecords_give_back_what_was_written(shards, check):
    expected = []
    for shard in range(3):
        write_ffrecord(shards / f"{shard}.ffr", payloads(shard))
        expected += rows(shards / f"{shard}.ffr", ({"data": data} for data in payloads(shard)))
    check(expected)


def json_lines(path, compress=bytes, start="", newline="\n", end="\n"):
    """Writes a file, and returns the lines that make what pyarrow parses from it."""
    # U+2028 and U+0085 end a line in Unicode, but not in JSON Lines.
    documents = [{"id": n, "text": 'a\n"語"\u2028\x85' * n} for n in range(30)]
    lines = [json.dumps(document, ensure_ascii=False) for document in documents]
    path.write_bytes(compress((start + newline.join(lines) + end).encode()))
    parsed = pyarrow.json.read_json(str(path)).to_pylist()
    return rows(path, ({"data": json.dumps(row, ensure_ascii=False).encode()} for row in parsed))


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("jsonl", bytes),
        ("jsonl.gz", gzip.compress),
        ("json.gz", lambda text: gzip.compress(text[:99]) + gzip.compress(text[99:])),
        ("jsonl.bz2", lambda text: bz2.compress(text[:99]) + bz2.compress(text[99:])),
        ("jsonl.zst", zstandard.compress),
        ("jsonl.zst", lambda text: zstandard.compress(text[:99]) + zstandard.compress(text[99:])),
    ],
    ids=["plain", "gzip", "gzip-members", "bzip2-streams", "zstd", "zstd-frames"],
)
def test_json_lines_match_pyarrow_with_a_bom_crlf_or_blank_lines(shards, check, ending, compress):
    check(
        json_lines(shards / f"a.{ending}", compress)
        + json_lines(shards / f"b.{ending}", compress, "\ufeff", "\r\n", "\r\n")
        + json_lines(shards / f"c.{ending}", compress, newline="\n\n", end="")
        + json_lines(shards / f"d.{ending}", compress, newline="\r", end="\r")
    )


def read_npy(path):
    array = numpy.load(path)
    return rows(path, ({"data": row} for row in array))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("uint8", (20, 8, 8, 3)),
        ("float16", (20, 7)),
        (">f8", (20, 2, 3)),
        ("int64", (20,)),
        ("bool", (20, 5)),
        ("complex64", (20, 2)),
        ("datetime64[s]", (20, 2)),
        ("U3", (20, 2)),
        ("S3", (20, 2)),
    ],
)
def test_npy_rows_match_numpy(shards, check, dtype, shape):
    for shard in range(2):
        array = numpy.random.default_rng(shard).integers(0, 3 if dtype == "bool" else 250, shape)
        numpy.save(shards / f"{shard}.npy", array.astype(dtype))
    check(read_all(shards, read_npy))


def test_every_npy_version_and_an_array_with_no_rows_are_read(shards, check):
    numpy.save(shards / "0.npy", numpy.zeros((0, 4), "int32"))
    for major in (1, 2, 3):
        with (shards / f"{major}.npy").open("wb") as file:
            array = numpy.arange(24, dtype="int32").reshape(6, 4) * major
            numpy.lib.format.write_array(file, array, version=(major, 0))
    check(read_all(shards, read_npy))


@pytest.mark.parametrize("dtype", ["uint16", numpy.uint32, numpy.dtype(">i4")], ids=str)
def test_token_sequences_match_a_memmap_without_its_remainder(shards, check, dtype):
    length, expected = 33, []
    for shard, tokens in enumerate([40 * length, length - 1, 9 * length + 5]):
        path = shards / f"train-{shard}.bin"
        numpy.random.default_rng(shard).integers(0, 50_000, tokens).astype(dtype).tofile(path)
        sequences = numpy.memmap(path, dtype, "r", shape=(tokens // length, length))
        expected += rows(path, ({"data": numpy.array(row)} for row in sequences))
    check(expected, dtype=dtype, sequence_length=length)
