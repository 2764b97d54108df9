"""Writes Fashion-MNIST as PNG files, in a folder for each split and class.

    apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py /dev/shm/fashion
    aws s3 sync /dev/shm/fashion s3://bucket/fashion

The data is Zalando Research's, under the MIT licence.
"""

import argparse
import gzip
import struct
from pathlib import Path

from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def write_split(source: Path, name: str, target: Path, limit: int | None) -> int:
    images = gzip.decompress((source / f"{name}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{name}-labels-idx1-ubyte.gz").read_bytes())[8:][:limit]
    height, width = struct.unpack_from(">II", images, 8)
    folders = [target / name for name in CLASSES.split()]
    for number, label in enumerate(labels):
        start = 16 + number * height * width
        image = Image.frombytes("L", (width, height), images[start : start + height * width])
        folders[label].mkdir(parents=True, exist_ok=True)
        image.save(folders[label] / f"{number:05}.png")
    return len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes Fashion-MNIST as PNG files by class.")
    parser.add_argument("folder", type=Path, help="gets train/ and test/")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--train", type=int, metavar="N", help="only the first N of 60,000")
    parser.add_argument("--test", type=int, metavar="N", help="only the first N of 10,000")
    arguments = parser.parse_args()
    if not arguments.source.is_dir():
        parser.error(f"{arguments.source} is missing; install dataset-fashion-mnist")
    for name, split, limit in ("train", "train", arguments.train), ("t10k", "test", arguments.test):
        count = write_split(arguments.source, name, arguments.folder / split, limit)
        print(f"wrote {count} images to {arguments.folder / split}")


if __name__ == "__main__":
    main()
