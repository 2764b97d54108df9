"""The reference writers and readers. A reader returns a key and fields for each sample."""

import importlib.util
import io
import itertools
import struct
import sys
import tarfile
import types
import zlib

import pyarrow
import pyarrow.parquet
import tfrecord
import webdataset
from comparing import rows
from PIL import Image
from webdataset.tariterators import group_by_keys, tar_file_expander

# These two packages' own __init__ imports Transformers, for loaders that are not used here.
for package in ("streaming", "streaming.base"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
MDSWriter = importlib.import_module("streaming.base.format").MDSWriter
LocalDataset = importlib.import_module("streaming.base.local").LocalDataset
HASHES = sorted(importlib.import_module("streaming.base.hashing").get_hashes())


def megatron():
    """The module of `IndexedDataset`, without the models that its package would import."""
    for package in ("megatron", "megatron.core", "megatron.core.datasets"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    sys.modules["megatron.core.utils"] = types.SimpleNamespace(log_single_rank=lambda *_: None)
    return importlib.import_module("megatron.core.datasets.indexed_dataset")


def picture(seed, mode="RGB"):
    size = (5 + seed % 7, 4 + seed % 3)
    return (
        Image.merge("RGB", [Image.linear_gradient("L").rotate(seed * band) for band in (1, 2, 3)])
        .resize(size)
        .convert(mode)
    )


def encoded(image, format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, format)
    return buffer.getvalue()


def write_webdataset(path, samples):
    with webdataset.TarWriter(str(path), encoder=False) as writer:
        for sample in samples:
            writer.write(sample)


def read_webdataset(path):
    with path.open("rb") as stream:
        samples = list(group_by_keys(tar_file_expander([{"url": path.name, "stream": stream}])))
    return [
        (
            f"{path.name}#{sample['__key__']}",
            {name: value for name, value in sample.items() if not name.startswith("__")},
        )
        for sample in samples
    ]


def write_tar(path, members, **options):
    """A member whose content is None is a folder."""
    with tarfile.open(path, "w", **options) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if content is None:
                member.type = tarfile.DIRTYPE
            member.size = len(content or b"")
            archive.addfile(member, io.BytesIO(content or b""))


def write_tfrecord(path, payloads):
    writer = tfrecord.TFRecordWriter(str(path))
    for label, payload in enumerate(payloads):
        writer.write({"image": (payload, "byte"), "label": (label, "int")})
    writer.close()


def read_tfrecord(path, compression=None):
    records = tfrecord.reader.tfrecord_iterator(str(path), compression_type=compression)
    return rows(path, ({"data": bytes(record)} for record in records))


def write_ffrecord(path, payloads):
    """From the format's description, because `ffrecord` cannot be installed with pip.

    A CRC32 of the table comes first. The table holds the count, each sample's CRC32 and each
    sample's offset, and the samples follow it.
    """
    count = len(payloads)
    *offsets, _ = itertools.accumulate(map(len, payloads), initial=12 + 12 * count)
    table = struct.pack(f"<Q{count}I{count}Q", count, *map(zlib.crc32, payloads), *offsets)
    path.write_bytes(struct.pack("<I", zlib.crc32(table)) + table + b"".join(payloads))


def write_arrow(path, table, kind, batch, compression=None):
    new = {"file": pyarrow.ipc.new_file, "stream": pyarrow.ipc.new_stream}[kind]
    options = pyarrow.ipc.IpcWriteOptions(compression=compression)
    with new(str(path), table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=batch)


def read_arrow(path, columns=None):
    content = path.read_bytes()
    opened = pyarrow.ipc.open_file if content.startswith(b"ARROW1") else pyarrow.ipc.open_stream
    table = opened(content).read_all()
    return rows(path, table.select(columns or table.column_names).to_pylist())


def read_parquet(path, columns=None):
    return rows(path, pyarrow.parquet.ParquetFile(path).read(columns).to_pylist())


def read_all(folder, reader, pattern="*", **options):
    return [sample for path in sorted(folder.glob(pattern)) for sample in reader(path, **options)]
