"""Arrow and Parquet, as pyarrow and Hugging Face's datasets write them."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import tailcut
from comparing import noise
from references import encoded, picture, read_all, read_arrow, read_parquet, write_arrow

MEDIA = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
POINT = pa.struct([("x", pa.float32()), ("tags", pa.list_(pa.string()))])


def moment(n):
    return datetime(1960 + 3 * n, 1 + n % 12, 9, 8, 7, 6, 1000 * n, timezone.utc)


COLUMNS = {
    "null": (pa.null(), lambda n: None),
    "bool": (pa.bool_(), lambda n: n % 2 == 0),
    "int8": (pa.int8(), lambda n: n - 128),
    "uint16": (pa.uint16(), lambda n: 65535 - n),
    "uint32": (pa.uint32(), lambda n: 2**32 - 1 - n),
    "int64": (pa.int64(), lambda n: n - 2**63),
    "uint64": (pa.uint64(), lambda n: 2**64 - 1 - n),
    "float16": (pa.float16(), lambda n: n / 8),
    "float32": (pa.float32(), lambda n: n / 7),
    "float64": (pa.float64(), lambda n: [n / 7, float("nan"), float("-inf"), -0.0][n % 4]),
    "string": (pa.string(), lambda n: "語\0" * n),
    "large_string": (pa.large_string(), str),
    "string_view": (pa.string_view(), lambda n: "v" * n),
    "binary": (pa.binary(), lambda n: noise(n, 40 * n)),
    "large_binary": (pa.large_binary(), lambda n: noise(n, n)),
    "fixed_binary": (pa.binary(3), lambda n: noise(n, 3)),
    "date32": (pa.date32(), lambda n: date(1950 + n, 2, 3)),
    "date64": (pa.date64(), lambda n: date(1950 + n, 2, 3)),
    "time32": (pa.time32("ms"), lambda n: time(n % 24, 2, 3, 4000)),
    "time64": (pa.time64("us"), lambda n: time(n % 24, 2, 3, n)),
    "naive": (pa.timestamp("us"), lambda n: moment(n).replace(tzinfo=None)),
    "utc": (pa.timestamp("ms", "UTC"), moment),
    "offset": (pa.timestamp("us", "+05:30"), moment),
    "zoned": (pa.timestamp("ms", "America/New_York"), moment),
    "zoned_seconds": (pa.timestamp("s", "Asia/Tokyo"), lambda n: moment(n).replace(microsecond=0)),
    "nested_zoned_seconds": (
        pa.list_(pa.struct([("at", pa.timestamp("s", "-03:00"))])),
        lambda n: [{"at": moment(n).replace(microsecond=0)}],
    ),
    "duration": (pa.duration("ms"), lambda n: timedelta(seconds=n - 9, milliseconds=n)),
    "decimal128": (pa.decimal128(12, 3), lambda n: Decimal(n - 9) / 8),
    "decimal256": (pa.decimal256(60, 2), lambda n: Decimal(f"-{10**50 + n}.25")),
    "list": (pa.list_(pa.int32()), lambda n: [None, *range(n)][: n % 6]),
    "large_list": (pa.large_list(pa.list_(pa.string())), lambda n: [["a"] * n, [], None]),
    "embedding": (pa.list_(pa.float32(), 3), lambda n: [n, n / 3, -n]),
    "map": (pa.map_(pa.string(), pa.int32()), lambda n: [(f"k{i}", i) for i in range(n % 4)]),
    "points": (pa.list_(POINT), lambda n: [{"x": n, "tags": ["t"] * (n % 3)}] * (n % 4)),
    "category": (pa.dictionary(pa.int32(), pa.string()), lambda n: "abc"[n % 3]),
    "image": (MEDIA, lambda n: {"bytes": encoded(picture(n)), "path": f"{n}.png"}),
    "audio": (MEDIA, lambda n: {"bytes": noise(n, 900), "path": None}),
}


def table(first=0, count=20):
    """Every fifth row is null, except in fixed-size lists, where pyarrow cannot read that back."""
    numbers = range(first, first + count)
    return pa.table(
        {
            name: pa.array(
                [None if n % 5 == 4 and name != "embedding" else make(n) for n in numbers], type
            )
            for name, (type, make) in COLUMNS.items()
        }
    )


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
def test_parquet_of_many_types_matches_pyarrow(shards, check, codec):
    for shard in range(2):
        path = shards / f"{shard}.parquet"
        pq.write_table(table(20 * shard), path, compression=codec, row_group_size=7)
    check(read_all(shards, read_parquet))


@pytest.mark.parametrize(
    "options",
    [
        {"data_page_version": "2.0", "write_page_checksum": True, "write_page_index": True},
        {"use_dictionary": False, "data_page_size": 64, "write_batch_size": 2},
        {"store_schema": False},
        {"version": "1.0", "use_compliant_nested_type": False},
        {"store_decimal_as_integer": True},
        {
            "use_dictionary": False,
            "column_encoding": {
                "int64": "DELTA_BINARY_PACKED",
                "string": "DELTA_BYTE_ARRAY",
                "binary": "DELTA_LENGTH_BYTE_ARRAY",
                "float32": "BYTE_STREAM_SPLIT",
            },
        },
    ],
    ids=["v2-pages", "tiny-pages", "no-arrow-schema", "version-1", "integer-decimals", "deltas"],
)
def test_parquet_writer_options_make_no_difference_from_pyarrow(shards, check, options):
    pq.write_table(table(), shards / "a.parquet", row_group_size=9, **options)
    check(read_all(shards, read_parquet))


@pytest.mark.parametrize("codec", [None, "lz4", "zstd"])
@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow_of_many_types_matches_pyarrow(shards, check, kind, codec):
    for shard in range(2):
        write_arrow(shards / f"{shard}.arrow", table(20 * shard), kind, 7, codec)
    check(read_all(shards, read_arrow))


def test_feather_matches_pyarrow(shards, check):
    pyarrow.feather.write_feather(table(), shards / "a.feather", chunksize=6)
    check(read_all(shards, read_arrow))


def test_a_stream_whose_dictionary_changes_between_batches_matches_pyarrow(shards, check):
    chunks = [pa.array(list(letters)).dictionary_encode() for letters in ("abab", "xyz", "ax")]
    write_arrow(shards / "a.arrow", pa.table({"letter": pa.chunked_array(chunks)}), "stream", 9)
    check(read_all(shards, read_arrow))


WRITERS = {
    "parquet": (lambda path, table: pq.write_table(table, path, row_group_size=8), read_parquet),
    "arrow": (lambda path, table: write_arrow(path, table, "file", 8), read_arrow),
    "arrows": (lambda path, table: write_arrow(path, table, "stream", 8, "zstd"), read_arrow),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_columns_select_and_order_the_fields(shards, bucket, check, ending):
    write, read = WRITERS[ending]
    write(shards / f"a.{ending}", table())
    columns = ["image", "category", "int8", "points"]
    check(read_all(shards, read, columns=columns), columns=columns)
    sample = tailcut.Dataset(bucket.url(shards), columns=columns)[0]
    assert [name for name in sample if not name.startswith("__")] == columns


@pytest.mark.parametrize("ending", WRITERS)
def test_tables_with_no_rows_hold_no_samples(shards, check, ending):
    write, read = WRITERS[ending]
    for shard, count in enumerate([0, 3, 0, 9, 0]):
        write(shards / f"{shard}.{ending}", table(shard, count))
    check(read_all(shards, read))


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_columns_that_are_not_named_are_not_fetched(shards, bucket, ending):
    path = shards / f"a.{ending}"
    images = [noise(n, 1 << 20) for n in range(32)]
    WRITERS[ending][0](path, pa.table({"image": images, "label": range(32)}))
    data = tailcut.Dataset(bucket.url(shards), columns=["label"], hedge_budget=0)
    assert [sample["label"] for sample in data] == list(range(32))
    assert sum(read.size for read in bucket.take_reads()) < path.stat().st_size / 10


def hugging_face():
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "text": datasets.Value("string"),
        "tokens": datasets.List(datasets.Value("int32")),
        "grid": datasets.Array2D((2, 2), "float32"),
        "answer": {"start": datasets.Value("int64"), "text": datasets.Value("string")},
    }
    samples = [
        {
            "image": picture(n),
            "label": n % 2,
            "text": "é" * n,
            "tokens": list(range(n)),
            "grid": [[n, 0.5], [1, 2]],
            "answer": {"start": n, "text": str(n)},
        }
        for n in range(30)
    ]
    return datasets.Dataset.from_list(samples, datasets.Features(features))


def undecoded(dataset):
    return dataset.cast_column("image", datasets.Image(decode=False)).to_list()


def keyed(samples, keys):
    return [(key, sample) for (key, _), sample in zip(keys, samples, strict=True)]


def test_save_to_disk_matches_load_from_disk(shards, check):
    hugging_face().save_to_disk(shards, num_shards=3)
    expected = undecoded(datasets.load_from_disk(shards, keep_in_memory=True))
    check(keyed(expected, read_all(shards, read_arrow, "data-*.arrow")))


def test_to_parquet_matches_from_parquet(shards, check, folder):
    hugging_face().to_parquet(shards / "train.parquet", batch_size=8)
    (shards / "README.md").write_text("A dataset card")
    loaded = datasets.Dataset.from_parquet(str(shards / "train.parquet"), cache_dir=folder / "hf")
    check(keyed(undecoded(loaded), read_parquet(shards / "train.parquet")))
