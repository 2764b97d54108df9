"""Values that would lose their name, their range or their shape."""

import json
from datetime import datetime

import numpy
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tailcut
from comparing import rows, strict
from references import write_arrow

FAR = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 2), None, datetime(2020, 1, 1)]


def write(folder, ending, table, **options):
    path = folder / f"0.{ending}"
    if ending == "parquet":
        pq.write_table(table, path, **options)
    else:
        write_arrow(path, table, "stream", 2)
    return path


def test_a_column_with_a_reserved_name_gets_a_number(shards):
    names = ["__key__", "__key__.1", "__index__"]
    write(shards, "parquet", pa.table([["a"], ["b"], [7]], names))
    own = {"__key__.2": "a", "__key__.1": "b", "__index__.1": 7}
    assert tailcut.Dataset(shards)[0] == {**own, "__key__": "0.parquet#0", "__index__": 0}


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_two_values_of_one_name_are_refused(shards, ending):
    pair = pa.StructArray.from_arrays([[1], [2]], ["x", "x"])
    write(shards, ending, pa.table([[1], [2], [3], pair], ["a", "a", "b", "pair"]))
    with pytest.raises(ValueError, match='several columns named "a"'):
        tailcut.Dataset(shards)
    assert tailcut.Dataset(shards, columns=["b"])[0]["b"] == 3
    with pytest.raises(ValueError, match="one name"):
        tailcut.Dataset(shards, columns=["pair"])[0]


@pytest.mark.parametrize("store_schema", [False, True])
def test_times_of_96_bits_keep_their_range(shards, check, store_schema):
    table = pa.table({"n": range(4), "in": [{"all": [time]} for time in FAR], "until": FAR})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    check(rows(write(shards, "parquet", table, **options), table.to_pylist()))


@pytest.mark.parametrize("int96", [False, True])
def test_nanoseconds_are_kept_as_pyarrow_keeps_them(shards, int96):
    counts = [1_600_000_000_000_000_001, -1]
    types = {"at": pa.timestamp("ns"), "zoned": pa.timestamp("ns", "Asia/Tokyo")}
    types["long"] = pa.duration("ns")
    table = pa.table({name: pa.array(counts, type) for name, type in types.items()})
    write(shards, "parquet", table, use_deprecated_int96_timestamps=int96)
    for sample, row in zip(tailcut.Dataset(shards), table.to_pylist(), strict=True):
        assert isinstance(sample["at"], pandas.Timestamp)
        assert strict({name: sample[name] for name in row}) == strict(row)


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_tensors_match_pyarrow(shards, check, ending):
    values = numpy.arange(72).reshape(3, 2, 3, 4)
    tensors = {dtype: values.astype(dtype) for dtype in ("uint8", "int64", "float16", "float64")}
    tensors["turned"] = values.astype("float32").transpose(0, 3, 2, 1)
    arrays = {name: pa.FixedShapeTensorArray.from_numpy_ndarray(it) for name, it in tensors.items()}
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 5], "int8"))
    nested = pa.ListArray.from_arrays([0, 1, 2, 3], arrays["int64"])
    path = write(shards, ending, pa.table({**arrays, "flag": flags, "nested": nested}))
    expected = [{name: tensor[n] for name, tensor in tensors.items()} for n in range(3)]
    for n, row in enumerate(expected):
        row.update(flag=flags[n].as_py(), nested=[row["int64"]])
    check(rows(path, expected))


def extension(name, array, metadata):
    """A column of a type that pyarrow has no class for."""
    about = {"ARROW:extension:name": name, "ARROW:extension:metadata": json.dumps(metadata)}
    return pa.table([array], pa.schema([pa.field("x", array.type, metadata=about)]))


def test_tensors_of_varying_shape_or_with_holes_keep_their_shape(shards, bucket):
    parts = pa.struct([("data", pa.list_(pa.int32())), ("shape", pa.list_(pa.int32(), 2))])
    data = [[1, 2, 3, 4], [1, None], []]
    stored = [dict(data=one, shape=[len(one) // 2, 2]) for one in data]
    write(shards, "arrow", extension("arrow.variable_shape_tensor", pa.array(stored, parts), {}))
    whole, holed, empty = (sample["x"] for sample in tailcut.Dataset(bucket.url(shards)))
    assert (whole.tolist(), holed, empty.shape) == ([[1, 2], [3, 4]], [[1, None]], (0, 2))


def test_a_row_group_that_expands_past_the_limit_is_refused_by_its_footer(shards):
    column = pa.DictionaryArray.from_arrays(numpy.zeros(4000, "int32"), ["x" * (1 << 20)])
    write(shards, "parquet", pa.table({"text": column}), compression="zstd", store_schema=False)
    with pytest.raises(Exception, match="bytes once decompressed"):
        tailcut.Dataset(shards)


def test_one_long_text_in_every_row_is_within_the_limit(shards):
    count = 1 << 20
    prompt = pa.DictionaryArray.from_arrays(numpy.zeros(count, "int32"), ["x" * 1400])
    labels = numpy.random.default_rng(0).integers(2, size=count)
    write(shards, "parquet", pa.table({"prompt": prompt, "label": labels}), store_schema=False)
    assert len(tailcut.Dataset(shards, columns=["prompt"])) == count
