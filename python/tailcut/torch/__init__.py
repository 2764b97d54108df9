"""tailcut for PyTorch."""

from typing import TYPE_CHECKING

from tailcut.torch._accelerate import prepare
from tailcut.torch._image_folder import ImageFolder
from tailcut.torch._sampler import Sampler

if TYPE_CHECKING:
    from tailcut.torch._checkpoint import StorageReader, StorageWriter
else:

    def __getattr__(name):
        # Importing torch.distributed.checkpoint takes a second, in every spawned worker too.
        if name not in ("StorageReader", "StorageWriter"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tailcut.torch import _checkpoint

        return getattr(_checkpoint, name)


__all__ = ["ImageFolder", "Sampler", "StorageReader", "StorageWriter", "prepare"]
