"""A sample cache that keeps training fed while shared storage stalls.

`Dataset` reads samples through a cache that all of a node's processes share, and
`tailcut.torch.Sampler` reads ahead for it. `Loader` serves a dataset or a `Mix` in batches by
itself. Only `tailcut.torch` needs PyTorch.

>>> import pathlib, tempfile, tailcut
>>> home = pathlib.Path(tempfile.mkdtemp())
>>> (home / "train").mkdir()
>>> _ = (home / "train" / "1.jpg").write_bytes(b"pixels")
>>> data = tailcut.Dataset(home / "train", cache_dir=home / "cache")
>>> data[0]
{'data': b'pixels', '__key__': '1.jpg', '__index__': 0}

>>> _ = (home / "web.bin").write_bytes(bytes(4096))
>>> web = tailcut.Dataset(home / "web.bin", home / "cache", dtype="uint16", sequence_length=128)
>>> loader = tailcut.Loader(tailcut.Mix({"web": web}), 8, collate="numpy")
>>> next(loader.stream(start=1_000_000)).shape
(8, 128)

>>> with tailcut.Checkpoints(home / "run-7", cache_dir=home / "cache") as checkpoints:
...     with checkpoints.save("step-1000") as checkpoint:
...         checkpoint.write("model.bin", b"weights")
...     checkpoints.wait()
...     (checkpoints.fetch(checkpoints.latest()) / "model.bin").read_bytes()
b'weights'

>>> path = tailcut.fetch(home / "train", cache_dir=home / "cache")
>>> (path / "1.jpg").read_bytes()
b'pixels'
>>> tailcut.release(path)

>>> cache = tailcut.Cache(home / "cache")
>>> cache.put("1.jpg, resized", b"fewer pixels")
>>> cache.get("1.jpg, resized")
b'fewer pixels'

The names in ``__all__``, here and in `tailcut.torch`, are supported. Modules and members that start
with an underscore may change in any release.
"""

from tailcut._cache import Cache
from tailcut._checkpoint_draft import Draft
from tailcut._checkpoint_peers import Checkpoint
from tailcut._checkpoints import Checkpoints
from tailcut._dataset import Dataset
from tailcut._fetch import fetch, release
from tailcut._loader import Loader
from tailcut._metrics import serve_metrics
from tailcut._mix import Mix
from tailcut._native import VERSION as __version__
from tailcut._native import Error

__all__ = [
    "Cache",
    "Checkpoint",
    "Checkpoints",
    "Dataset",
    "Draft",
    "Error",
    "Loader",
    "Mix",
    "__version__",
    "fetch",
    "release",
    "serve_metrics",
]
