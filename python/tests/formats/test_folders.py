"""Folders, as the tools that wrote them read them back."""

import json
from datetime import date

import datasets
import numpy
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import tailcut
from comparing import command
from references import LocalDataset, MDSWriter, write_webdataset

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"


def fields(location, **options):
    data = tailcut.Dataset(location, **options)
    return [{k: v for k, v in sample.items() if not k.startswith("__")} for sample in data]


def numbers(first, last):
    return datasets.Dataset.from_dict({"n": list(range(first, last))})


def parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_a_dictionary_saved_twice_matches_load_from_disk(shards):
    first = {"fit": numbers(50, 60), "old": numbers(0, 2), "holdout": numbers(7, 9)}
    datasets.DatasetDict(first).save_to_disk(shards, num_shards={"fit": 3})
    datasets.DatasetDict(fit=numbers(0, 6), holdout=numbers(6, 8)).save_to_disk(shards)
    loaded = datasets.load_from_disk(shards)
    for split in loaded:
        assert fields(shards, split=split) == loaded[split].to_list()
    assert fields(shards, split="all") == numbers(0, 8).to_list()
    with pytest.raises(ValueError, match=r'splits fit, holdout; .* split="all"'):
        tailcut.Dataset(shards)


CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: ["a/*", "b/more.parquet"]
  - split: hard
    path: b/test.parquet
- config_name: other
  data_files: c/*.parquet
---
"""


@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00002 data/train-00001-of-00002 data/test_sft-00000-of-00001",
        "training/0 training/1 valid/0 test/0",
        "my_train_1 my_train_2 my-dev eval2",
        "a/0 a/1 b/more b/test b/unused c/0",
    ],
)
def test_each_split_matches_load_dataset(shards, folder, names):
    for n, name in enumerate(names.split()):
        parquet(shards / f"{name}.parquet", n=[n, -n])
    if names.startswith("a/"):
        (shards / "README.md").write_text(CARD)
    loaded = datasets.load_dataset(str(shards), cache_dir=folder / "hf")
    assert len(loaded) > 1
    for split in loaded:
        assert fields(shards, split=split) == loaded[split].to_list()
    with pytest.raises(ValueError, match="holds the splits"):
        tailcut.Dataset(shards)


def test_warm_and_mirror_take_every_split_and_a_job_only_its_own(shards, bucket, folder):
    parquet(shards / "train.parquet", n=[0, 1], label=[0, 1])
    parquet(shards / "test.parquet", n=[2])
    (shards / ".hidden").write_text("x")
    url = bucket.url(shards)
    assert json.loads(command("warm", url, "--json").stdout)["resident"] == 3
    assert json.loads(command("mirror", url, folder / "copy", "--json").stdout)["copied"] == 3
    bucket.take_reads()
    with pytest.raises(ValueError, match="splits test, train"):
        tailcut.Dataset(url, refresh="never")
    with pytest.raises(ValueError, match=r"train.parquet adds label"):
        tailcut.Dataset(url, split="all")
    data = tailcut.Dataset(url, split="train")
    bucket.take_reads()
    assert [sample["label"] for sample in data] == [0, 1]
    assert bucket.take_reads() == []
    assert fields(url, split="all", columns=["n"]) == [{"n": 2}, {"n": 0}, {"n": 1}]


def test_a_manifest_of_all_splits_gives_one(shards, folder):
    parquet(shards / "train.parquet", n=[0])
    parquet(shards / "test.parquet", n=[1])
    tailcut.Dataset(shards, split="all").save_manifest(folder / "saved")
    assert len(tailcut.Dataset(folder / "saved")) == 2
    assert fields(folder / "saved", split="train") == [{"n": 0}]
    assert fields(folder / "saved", exclude="train*") == [{"n": 1}]


def test_ls_says_what_it_recognised_and_left_out(shards):
    numbers(0, 4).save_to_disk(shards, num_shards=2)
    numbers(0, 3).save_to_disk(shards)
    (shards / "notes.txt").write_text("x")
    done = command("ls", shards, "--exclude", "*.txt", "--json")
    listed = json.loads(done.stdout)
    assert (listed["format"], listed["layout"]) == ("arrow", "Hugging Face datasets")
    reasons = {reason["why"]: reason["count"] for reason in listed["passed_over"]}
    assert reasons == {"about the data": 2, "not listed in state.json": 2, "excluded": 1}
    assert b"2 files such as data-00000-of-00002.arrow: not listed in state.json" in done.stderr


@pytest.mark.parametrize("format", ["parquet", "ipc"])
def test_partitions_match_pyarrow(shards, format):
    table = pa.table(
        {
            "n": range(6),
            "label": ["a/b", "é =", None, "7", "a/b", "cat"],
            "year": [2020, -1, 2020, None, 2021, 2020],
            "day": [date(2020, 1, n + 1) for n in range(6)],
        }
    )
    hive = {"format": format, "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, shards, partitioning=["label", "year", "day"], **hive)
    written = pyarrow.dataset.dataset(shards, format=format, partitioning="hive")
    assert fields(shards) == written.to_table().to_pylist()
    for columns in (["year", "n"], ["label"]):
        read = fields(shards, columns=columns)
        assert read == written.to_table(columns).to_pylist()
        assert list(read[0]) == columns


def test_json_lines_have_their_partitions_warm_too(shards):
    (shards / "lang=en").mkdir()
    (shards / "lang=en" / "0.jsonl").write_text("{}\n")
    for _ in range(2):
        [sample] = tailcut.Dataset(shards).__getitems__([0])
        assert (sample["data"], sample["lang"]) == (b"{}", "en")


def test_mosaics_list_decides_over_stale_shards_and_second_copies(shards):
    def write(first, last, **options):
        columns = {"n": "int"}
        with MDSWriter(out=str(shards), columns=columns, size_limit=200, **options) as writer:
            for n in range(first, last):
                writer.write({"n": n})

    write(100, 140)
    stale = {path: path.read_bytes() for path in shards.glob("*.mds")}
    write(0, 9, compression="zstd", exist_ok=True)
    index = json.loads((shards / "index.json").read_text())
    last = max(stale)
    last.write_bytes(stale[last])
    assert len(index["shards"]) > 1
    index["shards"].reverse()
    (shards / "index.json").write_text(json.dumps(index))
    compressed = fields(shards)
    # Mosaic's reader unpacks each shard beside its compressed copy.
    for shard in index["shards"]:
        packed = pa.input_stream(shards / shard["zip_data"]["basename"], compression="zstd")
        (shards / shard["raw_data"]["basename"]).write_bytes(packed.read())
    loaded = LocalDataset(str(shards))
    assert compressed == fields(shards) == [loaded[n] for n in range(len(loaded))]


def test_shards_must_agree_on_their_columns_also_when_one_is_added(shards):
    parquet(shards / "0.parquet", n=pa.array([1], "int8"), note=[None])
    parquet(shards / "1.parquet", note=["a"], n=[2])
    assert len(tailcut.Dataset(shards)) == 2
    parquet(shards / "2.parquet", n=["3"], note=["b"])
    with pytest.raises(ValueError, match=r"n has numbers in 0.parquet and text in 2.parquet"):
        tailcut.Dataset(shards, refresh="always")
    assert len(tailcut.Dataset(shards, exclude="2.*")) == 2


def test_features_and_labels_are_not_one_dataset(shards):
    numpy.save(shards / "x_train.npy", numpy.zeros((4, 3)))
    numpy.save(shards / "y_train.npy", numpy.zeros(4, int))
    with pytest.raises(ValueError, match=r"floats of shape \[3\] in x_train.npy"):
        tailcut.Dataset(shards)


def test_an_archive_that_was_never_closed_is_warned_of_at_each_opening(shards):
    write_webdataset(shards / "0.tar", [{"__key__": key, "cls": b"1"} for key in "ab"])
    whole = (shards / "0.tar").read_bytes().rstrip(b"\0")
    (shards / "0.tar").write_bytes(whole + bytes(-len(whole) % 512))
    for refresh in ("always", "never"):
        done = command("ls", shards, "--refresh", refresh)
        assert done.stdout.split() == [b"0.tar#a", b"0.tar#b"]
        assert b"warning" in done.stderr and b"without an end mark (0.tar)" in done.stderr


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv", "tar", "npy", "bin", "jpg"])
def test_a_git_lfs_pointer_is_not_data(shards, bucket, ending):
    (shards / f"train.{ending}").write_text(POINTER)
    options = {"dtype": "uint8", "sequence_length": 2} if ending == "bin" else {}
    for location in (shards, bucket.url(shards)):
        with pytest.raises(Exception, match=r"Git LFS pointer.*git lfs pull"):
            tailcut.Dataset(location, **options)[0]
    assert tailcut.Dataset(shards, format="files")[0]["data"] == POINTER.encode()


def test_a_manifest_keeps_the_split_that_its_card_gave(shards, folder):
    for name in ("a/0", "b/more", "b/test"):
        parquet(shards / f"{name}.parquet", n=[0], m=[1])
    (shards / "README.md").write_text(CARD)
    for split in ("train", "all"):
        tailcut.Dataset(shards, split=split).save_manifest(folder / split)
    assert len(tailcut.Dataset(folder / "train", split="train", columns=["n"])) == 2
    for manifest, split in (("train", "all"), ("train", "hard"), ("all", "train")):
        with pytest.raises(ValueError, match="index the folder"):
            tailcut.Dataset(folder / manifest, split=split)


def test_one_partition_of_a_delta_table_is_refused_too(shards, bucket):
    parquet(shards / "a=1" / "b=2" / "0.parquet", n=[0])
    (shards / "_delta_log").mkdir()
    (shards / "_delta_log" / f"{0:020}.json").write_text("{}")
    for location in (shards / "a=1", bucket.url(shards / "a=1" / "b=2") + "/*.parquet"):
        with pytest.raises(ValueError, match="Delta table"):
            tailcut.Dataset(location)
