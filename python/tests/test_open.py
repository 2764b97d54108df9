"""Samples as files, in folders and in zip archives."""

import io
import pickle
import random
import re
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tailcut
import torch
from PIL import Image
from torch.utils.data import DataLoader, StackDataset

MIB = 1 << 20
LARGE = random.Random(0).randbytes(9 * MIB + 17)
PACKINGS = {"folder": None, "stored": zipfile.ZIP_STORED, "deflated": zipfile.ZIP_DEFLATED}


def opened(bucket, files, packing="folder", **options):
    if packing == "folder":
        for name, content in files.items():
            (bucket.root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (bucket.root / "data" / name).write_bytes(content)
        return tailcut.Dataset("s3://bucket/data", hedge_budget=0, format="files", **options)
    with zipfile.ZipFile(bucket.root / "data.zip", "w", PACKINGS[packing]) as archive:
        for name, content in files.items():
            archive.writestr(name, content, compresslevel=1)
    return tailcut.Dataset("s3://bucket/data.zip", hedge_budget=0, **options)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def fetched(bucket):
    return sum(read.size for read in bucket.take_reads())


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("side", [40, 2300])
def test_decoders_take_small_and_large_files(bucket, packing, side):
    import h5py
    import soundfile

    values = np.frombuffer(LARGE, np.uint8, side * side).reshape(side, side)
    wave = values.view(np.int16).ravel()

    def write_hdf5(file):
        with h5py.File(file, "w") as hdf5:
            hdf5["values"] = values

    writers = {
        "a.tif": lambda file: Image.fromarray(values).save(file, "TIFF"),
        "a.wav": lambda file: soundfile.write(file, wave, 8000, format="WAV"),
        "a.npy": lambda file: np.save(file, values),
        "a.npz": lambda file: np.savez(file, values=values),
        "a.pt": lambda file: torch.save(torch.tensor(values), file),
        "a.h5": write_hdf5,
    }
    data = opened(bucket, {name: written(write) for name, write in writers.items()}, packing)
    assert np.array_equal(Image.open(data.open("a.tif")), values)
    assert np.array_equal(soundfile.read(data.open("a.wav"), start=99, dtype="int16")[0], wave[99:])
    assert np.array_equal(np.load(data.open("a.npy")), values)
    assert np.array_equal(np.load(data.open("a.npz"))["values"], values)
    assert np.array_equal(torch.load(data.open("a.pt")), values)
    with h5py.File(data.open("a.h5")) as hdf5:
        assert np.array_equal(hdf5["values"][7:31], values[7:31])


@pytest.mark.parametrize("packing", PACKINGS)
def test_any_seeks_and_reads_agree_with_a_file_in_memory(bucket, packing):
    data = opened(bucket, {"first": b"x" * 999, "large": LARGE, "last": b"y" * 999}, packing)
    ours, theirs, draw = data.open("large"), io.BytesIO(LARGE), random.Random(1)
    for _ in range(150):
        near = draw.choice([0, 65536, 4 * MIB, len(LARGE)]) + draw.randrange(9)
        size = draw.choice([0, 1, 65535, 65537, 300_000])
        name, *arguments = draw.choice(
            [("seek", near), ("seek", -size, 2), ("seek", 5, 1), ("read", size), ("readline",)]
        )
        assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments)
        assert ours.tell() == theirs.tell()
    ours.seek(0)
    assert ours.read() == data["large"]["data"] == LARGE


@pytest.mark.parametrize(
    ("packing", "options"), [("folder", {}), ("folder", {"keys": ["a.bin"]}), ("stored", {})]
)
def test_a_large_file_is_fetched_and_cached_only_where_it_is_read(bucket, packing, options):
    data = opened(bucket, {"a.bin": LARGE}, packing, **options)
    for most in (400_000, 1):
        bucket.take_reads()
        with data.open("a.bin") as file:
            file.seek(5 * MIB)
            assert file.read(100_000) == LARGE[5 * MIB :][:100_000]
        assert fetched(bucket) < most


def test_a_large_file_that_was_warmed_or_changed_gives_its_present_bytes(bucket):
    data = opened(bucket, {"a.bin": LARGE})
    assert data.open("a.bin").read(9) == LARGE[:9]
    data = opened(bucket, {"a.bin": LARGE[1:]})
    assert data.open("a.bin").read(9) == LARGE[1:10]
    data.warm()
    bucket.take_reads()
    assert data.open("a.bin").read() == LARGE[1:]
    assert fetched(bucket) == 0


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_warmed_file_is_read_by_range_and_no_damage_is_served(bucket, cache_dir, packing):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    data = opened(bucket, {"a.bin": LARGE}, packing)
    data.warm()
    assert data.open("a.bin").read() == LARGE
    before, file = bytes_read(), data.open("a.bin")
    file.seek(5 * MIB)
    assert file.read1(None).startswith(LARGE[5 * MIB :][:99])
    assert bytes_read() - before < MIB

    segment = max(cache_dir.glob("data/*.segment"), key=lambda path: path.stat().st_size)
    with open(segment, "r+b") as damaged:
        damaged.seek(7 * MIB)
        damaged.write(b"damage")
    assert data.open("a.bin").read() == LARGE


def test_an_open_file_goes_on_in_a_child_and_from_a_pickle(bucket, start):
    file = opened(bucket, {"a.bin": LARGE}).open("a.bin")
    file.seek(MIB)
    assert start(file.read, 9).result() == LARGE[MIB:][:9]
    assert pickle.loads(pickle.dumps(file)).read(9) == LARGE[MIB:][:9]


@pytest.mark.parametrize("packing", ["folder", "stored"])
def test_a_key_is_found_as_annotation_files_spell_it(bucket, packing):
    data = opened(bucket, {"img/é 1.jpg": b"right", "img/2.jpg": b"wrong"}, packing)
    root = "s3://bucket/data" + ".zip" * (packing != "folder")
    others = ["./img/é 1.jpg", "img\\é 1.jpg", "img//é 1.jpg\r\n", "img/e\u0301 1.jpg"]
    for key in [*others, Path("img/é 1.jpg"), f"{root}/img/é 1.jpg", Path(root) / "img/é 1.jpg"]:
        assert data.open(key).read() == data.select([key])[0]["data"] == b"right"
    with pytest.raises(FileNotFoundError, match=r"img/2\.jpg"):
        data.open("2.jpg")
    with pytest.raises(KeyError, match=r"img/2\.jpg"):
        data.select(["img/é 1.jpg", "img/2.png"])


def test_a_zip_of_over_65535_members_past_4_gib_is_read_in_place(folder):
    with open(folder / "big.zip", "wb") as file:
        # A hole, as where a self-extracting archive has its program.
        file.seek(5 << 30)
        with zipfile.ZipFile(file, "w") as archive:
            for number in range(66_000):
                archive.writestr(f"{number}.txt", str(number))
    data = tailcut.Dataset(folder / "big.zip")
    assert (len(data), data.open("65999.txt").read()) == (66_000, b"65999")


def test_a_name_that_two_archives_have_is_asked_for_with_its_archive(folder):
    (folder / "coco").mkdir()
    for split in ("train", "val"):
        with zipfile.ZipFile(folder / f"coco/{split}2017.zip", "w") as archive:
            archive.writestr(f"{split}2017/1.jpg", split)
            archive.writestr("list.txt", split)
    data = tailcut.Dataset(folder / "coco")
    assert data.open("val2017/1.jpg").read() == data.open("val2017.zip#list.txt").read() == b"val"
    assert data.open(folder / "coco/val2017.zip/list.txt").read() == b"val"
    assert folder / "coco/train2017.zip/val2017/1.jpg" not in data
    with pytest.raises(KeyError, match=r"train2017\.zip#list\.txt"):
        data["list.txt"]


def test_an_encrypted_zip_is_refused_with_the_way_out(folder):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("a.jpg", "secret")
    content = bytearray(archive.getvalue())
    struct.pack_into("<H", content, content.index(b"PK\1\2") + 8, 1)
    (folder / "a.zip").write_bytes(content)
    with pytest.raises(ValueError, match=r"encrypted member, a\.jpg; .* without a password"):
        tailcut.Dataset(folder / "a.zip")


@pytest.mark.parametrize("ending", ["", ".zip"])
def test_the_recipe_for_pictures_beside_a_csv(folder, bucket, ending):
    import pandas

    (folder / "dogs/train").mkdir(parents=True)
    for number in range(70):
        Image.new("L", (8, 8), 3 * number).save(folder / f"dogs/train/{number:03}.jpg")
    rows = "".join(f"{number:03},{3 * number}\r\n" for number in reversed(range(70)))
    (folder / "dogs/labels.csv").write_text(f"\ufeffid,label\r\n{rows}")
    shutil.make_archive(folder / "dogs", "zip", folder / "dogs")
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    recipe = re.search(r"beside a CSV\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    names = {"tailcut": tailcut, "pandas": pandas, "Image": Image, "io": io, "transform": np.mean}
    names |= {"StackDataset": StackDataset, "DataLoader": DataLoader}
    exec(recipe.replace('/dogs"', f'/dogs{ending}"'), names)
    pictures, labels = (torch.cat(it).tolist() for it in zip(*names["loader"], strict=True))
    assert pictures == pytest.approx(labels, abs=1)
    assert sorted(labels) == list(range(0, 210, 3))
