"""A sample cache that keeps training fed while shared storage stalls.

`Dataset` reads samples through a cache that all of a node's processes share, and
`tailcut.torch.Sampler` reads ahead for it. Only `tailcut.torch` needs PyTorch.
"""

from tailcut._cache import Cache
from tailcut._checkpoint_draft import Draft
from tailcut._checkpoint_peers import Checkpoint
from tailcut._checkpoints import Checkpoints
from tailcut._dataset import Dataset
from tailcut._fetch import fetch, release
from tailcut._metrics import serve_metrics
from tailcut._native import VERSION as __version__
from tailcut._native import Error

__all__ = [
    "Cache",
    "Checkpoint",
    "Checkpoints",
    "Dataset",
    "Draft",
    "Error",
    "__version__",
    "fetch",
    "release",
    "serve_metrics",
]
