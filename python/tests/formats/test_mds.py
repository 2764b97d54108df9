import io
import json
import pickle
from decimal import Decimal

import numpy
import pytest
from comparing import noise
from PIL import Image
from references import LocalDataset, MDSWriter, encoded, picture

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]

ENCODINGS = {
    "bytes": lambda n: noise(n, 30 * n),
    "str": lambda n: "語" * n,
    "int": lambda n: (n - 9) * 10**15,
    "json": lambda n: {"n": n, "list": [None, 1.5, "é"]},
    "pkl": lambda n: {"set": {n}},
    "str_int": lambda n: (-10) ** n,
    "str_float": lambda n: [n / 7, float("inf"), 1e-300][n % 3],
    "str_decimal": lambda n: Decimal(n) / 7,
    "ndarray": lambda n: numpy.arange(300 * n + 2, dtype=NUMBERS[n % 11]).reshape(2, -1),
    "ndarray:int16": lambda n: numpy.full((n + 1, 1, 3), -n, "int16"),
    "ndarray:float32:2,3": lambda n: numpy.full((2, 3), n / 3, "float32"),
    "pil": lambda n: picture(n, ["RGB", "L", "RGBA", "F", "I"][n % 5]),
    "jpeg": picture,
    "png": picture,
    "list[pil]": lambda n: [picture(n + i) for i in range(n % 3)],
    "list[jpeg]": lambda n: [picture(n + i) for i in range(n % 3)],
    "list[png]": lambda n: [picture(n + i) for i in range(n % 3)],
    "jpeg_array": lambda n: [encoded(picture(n + i), "JPEG") for i in range(1 + n % 3)],
    **{name: numpy.dtype(name).type for name in NUMBERS},
}


def write(folder, compression=None):
    columns = {encoding: encoding for encoding in ENCODINGS}
    with MDSWriter(
        out=str(folder),
        columns=columns,
        compression=compression,
        size_limit=1 << 17,
        hashes=["sha1"],
    ) as writer:
        for n in range(30):
            writer.write({name: make(n) for name, make in ENCODINGS.items()})


def keys(folder, which):
    shards = json.loads((folder / "index.json").read_text())["shards"]
    assert len(shards) > 1
    return [f"{s[which]['basename']}#{row}" for s in shards for row in range(s["samples"])]


def pixels(value):
    if isinstance(value, list):
        return [pixels(item) for item in value]
    return numpy.asarray(value) if isinstance(value, Image.Image) else value


def read(folder):
    dataset = LocalDataset(str(folder))
    return [{k: pixels(v) for k, v in dataset[n].items()} for n in range(len(dataset))]


def decode(sample):
    """Does what tailcut leaves to its user, and the reference reader does itself."""

    def image(data):
        return pixels(Image.open(io.BytesIO(data)))

    images = {name: image(sample[name]) for name in ("jpeg", "png")}
    lists = {
        name: [*map(image, sample[name])] for name in ("list[jpeg]", "list[png]", "jpeg_array")
    }
    return {**sample, **images, **lists, "pkl": pickle.loads(sample["pkl"])}


def test_every_encoding_matches_mosaics_reader(shards, check):
    write(shards)
    check(list(zip(keys(shards, "raw_data"), read(shards), strict=True)), view=decode)


@pytest.mark.parametrize("compression", ["zstd", "zstd:12", "gz"])
def test_compressed_shards_match_mosaics_reader(shards, check, folder, compression):
    write(shards, compression)
    # The local reader does not decompress, so it gets the same samples plain.
    write(folder / "plain")
    check(list(zip(keys(shards, "zip_data"), read(folder / "plain"), strict=True)), view=decode)


def test_columns_select_the_fields(shards, check):
    write(shards)
    columns = ["str", "ndarray", "int"]
    expected = [{name: sample[name] for name in columns} for sample in read(shards)]
    check(list(zip(keys(shards, "raw_data"), expected, strict=True)), columns=columns)
