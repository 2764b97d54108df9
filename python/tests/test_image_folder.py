"""ImageFolder beside torchvision's."""

import pickle

import pytest
import torch
from loading import wait_until_resident
from PIL import Image
from tailcut.torch import ImageFolder, Sampler
from torch.utils.data import DataLoader, Subset
from torchvision import datasets
from torchvision.transforms import ToTensor

# Sorting whole keys would order several of these differently from torchvision.
IMAGES = [
    "cat/b.png",
    "cat/a/z.png",
    "cat/a/b/c.png",
    "cat/a-b/y.png",
    "cat/a.png",
    "cat/Z.PNG",
    "cat/.hidden.png",
    "cat-big/10.jpg",
    "cat-big/9.jpeg",
    "cat big/a #1 50%.bmp",
    "Zebra/é.png",
    "犬/x.tiff",
    "10/x.png",
    "9/deep/er/x.png",
]
STRAYS = ["README.txt", "top.png", "cat/notes.txt", "cat/a/png", "cat/.DS_Store"]


@pytest.fixture
def root(folder):
    root = folder / "images"
    for shade, name in enumerate(IMAGES):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if shade % 2 else "RGB", (4, 4), shade * 10).save(root / name)
    for name in STRAYS:
        (root / name).write_text("not an image")
    return root


def test_it_has_torchvisions_classes_and_samples(root):
    options = {"transform": ToTensor(), "target_transform": str}
    ours, theirs = ImageFolder(root, **options), datasets.ImageFolder(root, **options)
    for data in (ours, pickle.loads(pickle.dumps(ours))):
        for name in ("classes", "class_to_idx", "targets", "samples", "imgs"):
            assert getattr(data, name) == getattr(theirs, name)
        batch = data.__getitems__(range(len(data)))
        for mine, again, (image, target) in zip(data, batch, theirs, strict=True):
            assert torch.equal(mine[0], image) and torch.equal(again[0], image)
            assert mine[1] == again[1] == target


def test_is_valid_file_and_allow_empty_act_as_torchvisions(root):
    options = {"is_valid_file": lambda path: path.endswith("x.png")}
    for kind in (ImageFolder, datasets.ImageFolder):
        with pytest.raises(FileNotFoundError, match="Zebra"):
            kind(root, **options)
        with pytest.raises(FileNotFoundError):
            kind(root / "Zebra")
    ours = ImageFolder(root, allow_empty=True, **options)
    theirs = datasets.ImageFolder(root, allow_empty=True, **options)
    assert (ours.classes, ours.samples) == (theirs.classes, theirs.samples)


def test_images_are_found_by_key_and_stray_files_are_not(root):
    data = ImageFolder(root, loader=lambda file: file.read())
    assert [data.index(key) for key in list(data.keys())] == list(range(len(IMAGES)))
    assert data["cat/a.png"] == ((root / "cat/a.png").read_bytes(), data.class_to_idx["cat"])
    assert "cat/notes.txt" not in data
    with pytest.raises(KeyError):
        data["cat/notes.txt"]
    with pytest.raises(IndexError):
        data[len(IMAGES)]
    with pytest.raises(ValueError, match="not images"):
        data.get_or_substitute(0, "1s")


def test_a_sampler_reads_ahead_exactly_the_images_of_a_subset(root):
    data, theirs = ImageFolder(root, ToTensor()), datasets.ImageFolder(root, ToTensor())
    chosen = [11, 0, 5, 6, 13]
    subset = Subset(data, chosen)
    sampler = Sampler(subset, shuffle=False)
    [(images, targets)] = DataLoader(subset, 5, sampler=sampler, num_workers=1)
    assert torch.equal(images, torch.stack([theirs[index][0] for index in chosen]))
    assert targets.tolist() == [theirs.targets[index] for index in chosen]
    wait_until_resident(data, 5)


def test_setting_samples_is_refused_and_not_ignored(root):
    data = ImageFolder(root)
    with pytest.raises(AttributeError, match="Subset"):
        data.samples = data.samples[:2]
