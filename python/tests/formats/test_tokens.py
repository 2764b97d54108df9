"""Token files that say what they hold."""

import numpy
import pytest
import tailcut
import torch
from comparing import rows
from references import megatron

TOKENS = numpy.arange(1000, 1520)


def cut(path, tokens, length):
    whole = tokens[: len(tokens) // length * length].reshape(-1, length)
    return rows(path, ({"data": row} for row in whole))


def write_llm_c(path, tokens, magic=20240520, version=1):
    """From the layout's description, because llm.c is no package."""
    header = numpy.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())


def write_megatron(prefix, dtype, **options):
    builder = megatron().IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, **options)
    for n in range(12):
        for sentence in range(1 + n % 3):
            builder.add_item(torch.arange(n, 3 * n + sentence + 1), mode=n % 2)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    written = megatron().IndexedDataset(str(prefix))
    return [numpy.array(written[n]) for n in range(len(written))]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "int64"])
def test_megatron_matches_its_own_reader(shards, check, dtype):
    sequences, pieces = [], []
    for name, multimodal in (("a_text_document", False), ("b_text_document", True)):
        written = write_megatron(shards / name, getattr(numpy, dtype), multimodal=multimodal)
        sequences += rows(shards / f"{name}.bin", ({"data": tokens} for tokens in written))
        pieces += cut(shards / f"{name}.bin", numpy.concatenate(written), 16)
    check(sequences)
    check(pieces, sequence_length=16)


@pytest.mark.parametrize("name", ["", "/corpus.bin", "/{corpus,corpus}.bin", "/*.bin"])
def test_megatrons_type_holds_however_the_file_is_named(shards, bucket, name):
    write_megatron(shards / "corpus", numpy.int32)
    location = bucket.url(shards) + name
    assert tailcut.Dataset(location, sequence_length=2)[0]["data"].dtype == "int32"
    with pytest.raises(ValueError, match="int32, not uint16"):
        tailcut.Dataset(location, sequence_length=2, dtype="uint16")


def test_another_index_of_the_same_tokens_gives_its_own_sequences(shards):
    for cuts in ([6], [2, 6]):
        builder = megatron().IndexedDatasetBuilder(str(shards / "new.bin"), dtype=numpy.int32)
        pieces = numpy.split(numpy.arange(12), cuts)
        for piece in pieces:
            builder.add_item(torch.from_numpy(piece))
        builder.finalize(str(shards / "c.idx"))
        if not (shards / "c.bin").exists():
            (shards / "c.bin").write_bytes((shards / "new.bin").read_bytes())
        (shards / "new.bin").unlink()
        read = [sample["data"].tolist() for sample in tailcut.Dataset(shards, refresh="always")]
        assert read == [piece.tolist() for piece in pieces]


@pytest.mark.parametrize("options", [{}, {"dtype": "uint16"}, {"format": "tokens"}])
def test_headers_are_not_tokens(shards, check, options):
    expected = []
    for n in range(7):
        write_llm_c(shards / f"train_{n:06}.bin", (TOKENS + n).astype("<u2"))
        expected += cut(shards / f"train_{n:06}.bin", (TOKENS + n).astype("<u2"), 128)
    check(expected, sequence_length=128, **options)


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_one_long_array_is_cut_as_numpy_would(shards, bucket, check, dtype):
    numpy.save(shards / "train.npy", TOKENS.astype(dtype))
    check(cut(shards / "train.npy", numpy.load(shards / "train.npy"), 100), sequence_length=100)
    assert len(tailcut.Dataset(bucket.url(shards / "train.npy"), sequence_length=100)) == 5


def test_bare_files_cost_a_few_requests_however_many_they_are(shards, bucket):
    for n in range(60):
        TOKENS.astype("<u2").tofile(shards / f"part-{n:02}.npy")
    options = {"dtype": "uint16", "sequence_length": 8, "hedge_budget": 0}
    assert len(tailcut.Dataset(bucket.url(shards), **options)) == 60 * 65
    assert len(bucket.take_reads()) <= 7
    tailcut.Dataset(bucket.url(shards), refresh="always", **options)
    assert bucket.take_reads() == []


def test_a_series_with_headers_is_noticed_among_bare_files(shards, check):
    tokens = TOKENS.astype("<u2")
    names = [f"{series}{n}.bin" for series in "abc" for n in range(4)]
    for name in names:
        write_llm_c(shards / name, tokens) if name[0] == "b" else tokens.tofile(shards / name)
    expected = [row for name in names for row in cut(shards / name, tokens, 200)]
    check(expected, dtype="uint16", sequence_length=200)
