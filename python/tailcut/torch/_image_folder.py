"""Images in a folder for each class."""

import io
import operator
import os
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

import torch.utils.data

from tailcut._dataset import Dataset, Which, is_key
from tailcut._messages import name_sample
from tailcut._native import printable
from tailcut._options import PathLike, Time, absolute

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def _load_rgb(file: IO[bytes]) -> Any:
    from PIL import Image

    return Image.open(file).convert("RGB")


class ImageFolder(Dataset, torch.utils.data.Dataset[Any]):
    """torchvision's `ImageFolder`, on any store: ``data[i]`` is ``(image, target)``.

    Samples, `classes`, `class_to_idx` and `targets` are in torchvision's order, or in that of
    `keys`. `loader` is given an open binary file and not a path. Other keyword arguments are
    `tailcut.Dataset`'s.
    """

    _takes_every_file = True

    def __init__(
        self,
        root: PathLike,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        loader: Callable[[IO[bytes]], Any] = _load_rgb,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        **options: Any,
    ) -> None:
        if os.fspath(root).lower().endswith(".zip") and not os.path.isdir(root):
            raise ValueError(
                "ImageFolder takes a folder; open a zip archive as a tailcut.Dataset, and take "
                "each class from its sample's key"
            )
        super().__init__(root, transform=transform, format="files", **options)
        self.target_transform = target_transform
        self.loader = loader
        self.extensions = None if is_valid_file else _EXTENSIONS
        self._keyed = options.get("keys") is not None

        self.classes, self.class_to_idx = self.find_classes(self.root)
        if type(self).make_dataset is ImageFolder.make_dataset:
            images = self._images(self.class_to_idx, self.extensions, is_valid_file, allow_empty)
        else:
            self._made = self.make_dataset(
                self.root,
                class_to_idx=self.class_to_idx,
                extensions=self.extensions,
                is_valid_file=is_valid_file,
                allow_empty=allow_empty,
            )
            images = [(self._find(sample[0]), sample[1]) for sample in self._made]
        # Arrays, because a forked worker copies every page of a list whose items it touches.
        self._indices = array("Q", (index for index, _ in images))
        self._by_index = array("Q", sorted(range(len(images)), key=self._indices.__getitem__))
        self._targets: Sequence[Any] = [target for _, target in images]
        if all(type(target) is int and abs(target) < 1 << 31 for target in self._targets):
            self._targets = array("i", self._targets)

    def find_classes(self, directory: PathLike) -> tuple[list[str], dict[str, int]]:
        """The root's folders in order, and each one's number. A subclass may choose others."""
        self._check_root(directory)
        keys = super().keys()
        folders = {key.partition("/")[0] for key in keys if "/" in key}
        classes = sorted(folders.union(self._handle.inherited.marked_folders()))
        if not classes:
            raise FileNotFoundError(f"{printable(self.root)} has no class folders")
        return classes, {name: target for target, name in enumerate(classes)}

    def make_dataset(
        self,
        directory: PathLike,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """The path and target of each image of these classes. A subclass may choose others."""
        self._check_root(directory)
        images = self._images(class_to_idx, extensions, is_valid_file, allow_empty)
        return [(f"{self.root}/{self._key(index)}", target) for index, target in images]

    @cached_property
    def samples(self) -> list[tuple[str, int]]:
        """Each sample's path or URL, and its target. It may be edited, or replaced."""
        return self._made

    @cached_property
    def imgs(self) -> list[tuple[str, int]]:
        """torchvision's other name for the list that `samples` is at first."""
        return self._made

    @cached_property
    def targets(self) -> list[int]:
        """Each sample's target at first. As in torchvision, no label is taken from here."""
        return list(self._targets)

    @cached_property
    def _made(self) -> list[tuple[str, int]]:
        root, pairs = self.root, zip(self._indices, self._targets, strict=True)
        return [(f"{root}/{self._key(index)}", target) for index, target in pairs]

    @property
    def _listed(self) -> Sequence[Any] | None:
        """The list of samples, which decides once anyone has had the chance to edit it."""
        seen = "samples" in self.__dict__ or "_made" in self.__dict__
        return self.samples if seen or type(self).samples is not ImageFolder.samples else None

    def __len__(self) -> int:
        return len(self._indices if (listed := self._listed) is None else listed)

    def __contains__(self, key: object) -> bool:
        return is_key(key) and self._position_of(key) is not None

    def keys(self) -> Iterator[str]:
        return map(self._key, self._subset())

    def index(self, key: PathLike) -> int:
        position = self._position_of(key)
        if position is None:
            raise KeyError(printable(f"{key!r} in {self.root} is not an image of a class"))
        return position

    def get_or_substitute(self, which: Which, deadline: Time) -> Any:
        """As for any dataset, if every file under the root is one of the images."""
        if len(self) != self._len:
            raise ValueError(
                f"{printable(self.root)} holds files that are not images, and one of them might "
                "stand in; leave them out with include=, or use tailcut.torch.Sampler"
            )
        return super().get_or_substitute(which, deadline)

    def _images(
        self,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None,
        is_valid_file: Callable[[str], bool] | None,
        allow_empty: bool,
    ) -> list[tuple[int, int]]:
        """Each image's index in the manifest, and its target."""
        if not class_to_idx:
            raise ValueError("class_to_idx is empty; give at least one class")
        root, endings = self.root, extensions or _EXTENSIONS
        found: dict[str, list[tuple[str, str, int]]] = {name: [] for name in class_to_idx}
        # A subclass may name folders further down.
        depths = {name.count("/") + 1 for name in found}
        for index, key in enumerate(super().keys()):
            folder, _, file = key.rpartition("/")
            parts = folder.split("/")
            for name in {"/".join(parts[:depth]) for depth in depths} & found.keys():
                if (
                    is_valid_file(f"{root}/{key}")
                    if is_valid_file
                    else key.lower().endswith(endings)
                ):
                    found[name].append((folder, file, index))
        if not allow_empty and (empty := sorted(name for name in found if not found[name])):
            raise FileNotFoundError(
                printable(f"{root} has no image in {', '.join(empty)}")
                + "; pass allow_empty=True to go on"
            )
        images = [
            (i, class_to_idx[name]) for name in sorted(found) for *_, i in sorted(found[name])
        ]
        return sorted(images, key=operator.itemgetter(0)) if self._keyed else images

    def _check_root(self, directory: PathLike) -> None:
        if absolute(directory).rstrip("/") != self.root:
            raise ValueError(
                printable(f"{directory} is not the root, {self.root}; open another ImageFolder")
            )

    def _find(self, path: PathLike) -> int:
        """The index in the manifest of a path in `samples`."""
        prefix, text = f"{self.root}/", os.fspath(path)
        index_of = self._handle.inherited.index_of
        if text.startswith(prefix) and (index := index_of(text[len(prefix) :])) is not None:
            return index
        for root in (prefix, f"{self._given_root or self.root}/"):
            is_below = (whole := absolute(text)).startswith(root)
            if is_below and (index := self._index_of(whole[len(root) :])) is not None:
                return index
        raise ValueError(
            printable(f"samples names {text}, which is no file of {self.root}")
            + "; open a root that holds it"
        )

    def _position_of(self, key: PathLike) -> int | None:
        """The first sample with this key."""
        located = self._index_of(key)
        if located is None:
            return None
        nth = bisect_left(self._by_index, located, key=self._indices.__getitem__)
        if nth < len(self._by_index):
            position = self._by_index[nth]
            if position < len(self) and self._locate(position) == located:
                return position
        if self._listed is not None:
            with suppress(ValueError):
                return self._subset().index(located)
        return None

    def _locate(self, which: Which) -> int:
        position = self._position(which)
        listed = self._listed
        return self._indices[position] if listed is None else self._find(listed[position][0])

    def _finish(self, sample: dict[str, Any], which: Which) -> Any:
        # One file may be listed under two targets, so only a stand-in is looked up by its key.
        asked = self._position(which)
        position = self._position_of(sample["__key__"]) if "__instead_of__" in sample else asked
        if position is None:
            return self[which]
        listed = self._listed
        target = self._targets[position] if listed is None else listed[position][1]
        try:
            image = self.loader(io.BytesIO(sample["data"]))
            if self.transform is not None:
                image = self.transform(image)
        except Exception as error:
            name_sample(error, sample["__key__"])
            raise
        if self.target_transform is not None:
            target = self.target_transform(target)
        return image, target

    def _subset(self) -> Sequence[int]:
        listed = self._listed
        return self._indices if listed is None else array("Q", (self._find(s[0]) for s in listed))
