"""Files from each format's own project, which lie beside the repository and not in it."""

from pathlib import Path

import pytest
from comparing import compare
from references import read_arrow, read_parquet, read_tfrecord, read_webdataset

PUBLIC = Path(__file__).resolve().parents[4] / "shared" / "formats"

pytestmark = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"{PUBLIC} is absent")

READERS = {
    "webdataset": read_webdataset,
    "tfrecord": read_tfrecord,
    "arrow": read_arrow,
    "parquet": read_parquet,
}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("webdataset/compressed.tar", 3),
        ("webdataset/mpdata.tar", 100),
        ("webdataset/sample.tgz", 90),
        ("tfrecord/example.tfrecord", 4),
        ("tfrecord/sequence_example.tfrecord", 4),
        ("arrow/generated_binary.stream", 37),
        ("arrow/generated_primitive.stream", 37),
        ("arrow/generated_primitive.arrow_file", 37),
        ("arrow/generated_zstd.stream", 60),
        ("arrow/generated_lz4.arrow_file", 60),
        ("parquet/binary.parquet", 12),
        ("parquet/datapage_v1-uncompressed-checksum.parquet", 5120),
        ("parquet/sort_columns.parquet", 6),
    ],
)
def test_a_public_file_matches_its_reference_reader(folder, name, count):
    path = PUBLIC / name
    expected = READERS[path.parent.name](path)
    assert len(expected) == count
    compare(path, expected, folder)
