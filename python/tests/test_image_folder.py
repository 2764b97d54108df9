"""ImageFolder beside torchvision's."""

import os
import pickle
from pathlib import Path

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


def assert_alike(ours, theirs):
    for data in (ours, pickle.loads(pickle.dumps(ours))):
        batch = data.__getitems__(range(len(data)))
        for nth, (image, target) in enumerate(theirs):
            assert data[nth] == batch[nth] == data.get(nth, "1h") == (image, target)
        assert len(data) == len(theirs)
        for name in ("classes", "class_to_idx", "targets", "samples", "imgs"):
            assert getattr(data, name) == getattr(theirs, name)


@pytest.mark.parametrize("inside", [".", "deep/er", ".DS_Store", "notes.txt"])
def test_a_class_folder_with_no_image_is_an_error_or_keeps_its_number(root, folder, inside):
    (root / "bird").mkdir()
    if inside in (".", "deep/er"):
        (root / "bird" / inside).mkdir(parents=True, exist_ok=True)
    else:
        (root / "bird" / inside).touch()
    for kind in (ImageFolder, datasets.ImageFolder):
        with pytest.raises(FileNotFoundError, match="bird"):
            kind(root)
    ours, theirs = ImageFolder(root, allow_empty=True), datasets.ImageFolder(root, allow_empty=True)
    assert_alike(ours, theirs)
    ours.save_manifest(folder / "images.manifest")
    assert_alike(ImageFolder(folder / "images.manifest", allow_empty=True), theirs)


@pytest.mark.parametrize(
    "edit",
    [
        "data.samples = data.samples[::-2]",
        "data.samples = [(path, target % 2) for path, target in data.imgs]",
        "data.samples = [(os.path.relpath(path), 1) for path, _ in data.samples]",
        "data.samples += [(data.samples[0][0], 99)]",
        "del data.samples[3:6]",
        "data.imgs.reverse()",
        "data.imgs = data.imgs[:2]",
        "data.targets[0] = 5",
        "data.targets = [0] * len(data)",
        "data.class_to_idx['cat'] = 77",
    ],
)
def test_an_edit_does_what_it_does_in_torchvision(root, edit):
    ours, theirs = ImageFolder(root), datasets.ImageFolder(root)
    for data in (ours, theirs):
        exec(edit, {"data": data, "os": os})
    assert_alike(ours, theirs)
    keys = list(ours.keys())
    assert [root / key for key in keys] == [Path(p).resolve() for p, _ in theirs.samples]
    assert all(ours.key(ours.index(key)) == key for key in keys)


def test_a_sampler_and_workers_serve_the_edited_samples(root):
    data, theirs = ImageFolder(root, ToTensor()), datasets.ImageFolder(root, ToTensor())
    for one in (data, theirs):
        one.samples = [(path, 7 - nth) for nth, (path, _) in enumerate(one.samples[::-4])]
    [ours] = DataLoader(data, 4, sampler=Sampler(data, shuffle=False), num_workers=1)
    assert all(map(torch.equal, ours, next(iter(DataLoader(theirs, 4)))))
    wait_until_resident(data, 4)


def test_a_sample_from_elsewhere_is_an_error(root):
    data = ImageFolder(root)
    data.samples.append(("/elsewhere/cat/a.png", 0))
    with pytest.raises(ValueError, match="/elsewhere/cat/a"):
        data[-1]


class TwoClasses:
    def find_classes(self, directory):
        classes, _ = super().find_classes(directory)
        return [classes[-1], "cat/a"], {classes[-1]: 0, "cat/a": 1}


class EveryOther:
    def make_dataset(self, directory, *arguments, **options):
        samples = super().make_dataset(directory, *arguments, **options)
        return [(path, target / 2) for path, target in samples[::-2]]


class Static:
    @staticmethod
    def make_dataset(directory, class_to_idx, **options):
        return [(os.path.join(directory, "cat", "b.png"), 3)]


@pytest.mark.parametrize("own", [TwoClasses, EveryOther, Static])
def test_a_subclass_chooses_classes_and_samples_as_in_torchvision(root, own):
    ours, theirs = (
        type("Own", (own, kind), {})(root) for kind in (ImageFolder, datasets.ImageFolder)
    )
    assert list(ours) == list(theirs)
    assert (ours.classes, ours.targets, ours.imgs) == (theirs.classes, theirs.targets, theirs.imgs)


def test_a_key_list_keeps_its_order(root):
    keys = ["cat/b.png", "10/x.png", "cat/a.png", "10/x.png"]
    data = ImageFolder(root, keys=keys)
    assert (list(data.keys()), [target for _, target in data]) == (keys, [1, 0, 1, 0])


@pytest.mark.parametrize("kept", [5, 45])
def test_a_picture_that_does_not_decode_is_named(root, kept):
    path = root / "cat/a.png"
    path.write_bytes(path.read_bytes()[:kept])
    data = ImageFolder(root)
    with pytest.raises(OSError, match=r"'cat/a\.png'"):
        list(DataLoader(data, 4, num_workers=1, collate_fn=len))
