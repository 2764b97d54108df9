"""Images in a folder for each class."""

import io
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import IO, Any

import torch.utils.data

from tailcut._dataset import Dataset, Which
from tailcut._options import PathLike, Time

_ENDINGS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def _load_rgb(file: IO[bytes]) -> Any:
    from PIL import Image

    return Image.open(file).convert("RGB")


class ImageFolder(Dataset, torch.utils.data.Dataset[Any]):
    """torchvision's `ImageFolder`, on any store: ``data[i]`` is ``(image, target)``.

    Samples, `classes`, `class_to_idx` and `targets` are in torchvision's order. `loader` is given
    an open binary file and not a path, `samples` is only for reading, and a class folder with no
    file at all is not seen, since object stores have none. Other keyword arguments are
    `tailcut.Dataset`'s.
    """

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
        super().__init__(root, transform=transform, format="files", **options)
        self.target_transform = target_transform
        self.loader = loader
        self.extensions = None if is_valid_file else _ENDINGS

        prefix = self.root
        found: dict[str, list[tuple[str, int]]] = {}
        for index, key in enumerate(super().keys()):
            name, nested, _ = key.partition("/")
            if nested:
                images = found.setdefault(name, [])
                if is_valid_file(f"{prefix}/{key}") if is_valid_file else _is_image(key):
                    images.append((key.rpartition("/")[0], index))
        if not found:
            raise FileNotFoundError(f"{prefix} has no class folders")
        self.classes = sorted(found)
        self.class_to_idx = {name: target for target, name in enumerate(self.classes)}
        if not allow_empty and (empty := [name for name in self.classes if not found[name]]):
            raise FileNotFoundError(
                f"{prefix} has no image in {', '.join(empty)}; pass allow_empty=True to go on"
            )

        # Arrays, because a forked worker copies every page of a list whose items it touches.
        self._indices = array("Q")
        self._targets = array("I")
        for target, name in enumerate(self.classes):
            self._indices.extend(index for _, index in sorted(found[name]))
            self._targets.extend([target] * len(found[name]))
        self._by_index = array("Q", sorted(range(len(self)), key=self._indices.__getitem__))

    @cached_property
    def targets(self) -> list[int]:
        """Each sample's class."""
        return self._targets.tolist()

    @property
    def samples(self) -> list[tuple[str, int]]:
        """Each sample's path or URL, and its class. Changing this list changes no sample."""
        return self._samples

    @samples.setter
    def samples(self, samples: object) -> None:
        raise AttributeError("samples cannot be set; use a Subset, or target_transform to relabel")

    @cached_property
    def _samples(self) -> list[tuple[str, int]]:
        root = self.root
        pairs = zip(self.keys(), self._targets, strict=True)
        return [(f"{root}/{key}", target) for key, target in pairs]

    @property
    def imgs(self) -> list[tuple[str, int]]:
        """torchvision's other name for `samples`."""
        return self.samples

    def __len__(self) -> int:
        return len(self._indices)

    def __contains__(self, key: object) -> bool:
        return (
            isinstance(key, str) and self._place(self._handle.inherited.index_of(key)) is not None
        )

    def keys(self) -> Iterator[str]:
        return map(self._key, self._indices)

    def index(self, key: str) -> int:
        place = self._place(super().index(key))
        if place is None:
            raise KeyError(f"{key!r} in {self.root} is not an image of a class")
        return place

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_samples"}

    def _place(self, located: int | None) -> int | None:
        if located is not None:
            nth = bisect_left(self._by_index, located, key=self._indices.__getitem__)
            if nth < len(self) and self._indices[self._by_index[nth]] == located:
                return self._by_index[nth]
        return None

    def _locate(self, which: Which) -> int:
        return self._indices[self.index(which) if isinstance(which, str) else which]

    def _finish(self, sample: dict[str, Any]) -> tuple[Any, Any]:
        image = self.loader(io.BytesIO(sample["data"]))
        target: Any = self.class_to_idx[sample["__key__"].partition("/")[0]]
        if self.transform is not None:
            image = self.transform(image)
        if self.target_transform is not None:
            target = self.target_transform(target)
        return image, target

    def get_or_substitute(self, which: Which, deadline: Time) -> Any:
        """As for any dataset, if every file under the root is one of the images."""
        if len(self) != self._len:
            raise ValueError(
                f"{self.root} holds files that are not images, and one of them might stand in; "
                "leave them out with include=, or use tailcut.torch.Sampler"
            )
        return super().get_or_substitute(which, deadline)

    def _subset(self) -> Sequence[int]:
        return self._indices


def _is_image(key: str) -> bool:
    return key.lower().endswith(_ENDINGS)
