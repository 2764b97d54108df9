"""tailcut for PyTorch.

`Sampler` stands where ``DistributedSampler`` stood, and `ImageFolder` where torchvision's did.
`BatchSampler` reads ahead for batches of your own. `adopt` is for the Hugging Face `Trainer`,
`prepare` for Accelerate, `CheckpointIO` for Lightning, and `StorageWriter` and `StorageReader` for
``torch.distributed.checkpoint``.

>>> import pathlib, tempfile, torch, tailcut.torch
>>> home = pathlib.Path(tempfile.mkdtemp())
>>> (home / "train").mkdir()
>>> for n in range(10):
...     _ = (home / "train" / f"{n}.txt").write_text(str(n))
>>> data = tailcut.Dataset(home / "train", home / "cache", transform=lambda s: int(s["data"]))
>>> sampler = tailcut.torch.Sampler(data, seed=7)
>>> loader = torch.utils.data.DataLoader(data, batch_size=4, sampler=sampler)
>>> sampler.set_epoch(0)
>>> sorted(torch.cat(list(loader)).tolist())
[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]

>>> import PIL.Image
>>> for name in ("cat", "dog"):
...     (home / "pets" / name).mkdir(parents=True)
...     PIL.Image.new("RGB", (4, 3)).save(home / "pets" / name / "1.png")
>>> pets = tailcut.torch.ImageFolder(home / "pets", cache_dir=home / "cache")
>>> image, target = pets[1]
>>> image.size, pets.classes[target]
((4, 3), 'dog')
"""

import typing as _typing

from tailcut.torch._accelerate import prepare
from tailcut.torch._batch_sampler import BatchSampler
from tailcut.torch._checkpoint_io import CheckpointIO
from tailcut.torch._image_folder import ImageFolder
from tailcut.torch._sampler import Sampler
from tailcut.torch._trainer import adopt

if _typing.TYPE_CHECKING:
    from tailcut.torch._checkpoint import StorageReader, StorageWriter
else:

    def __getattr__(name):
        # Importing torch.distributed.checkpoint takes a second, in every spawned worker too.
        if name not in ("StorageReader", "StorageWriter"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tailcut.torch import _checkpoint

        return getattr(_checkpoint, name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "BatchSampler",
    "CheckpointIO",
    "ImageFolder",
    "Sampler",
    "StorageReader",
    "StorageWriter",
    "adopt",
    "prepare",
]
