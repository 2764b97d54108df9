"""tailcut for PyTorch."""

from tailcut.torch._accelerate import prepare
from tailcut.torch._image_folder import ImageFolder
from tailcut.torch._sampler import Sampler

__all__ = ["ImageFolder", "Sampler", "prepare"]
