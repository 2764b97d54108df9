"""Exact reads of a dataset, or of a selection from one."""

import hashlib
import io
import json
import operator
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex, TypeGuard

from tailcut import _native
from tailcut import _options as options
from tailcut._file import MissingFile, open_file
from tailcut._handles import DatasetHandle
from tailcut._keys import folder_and_keys, spellings
from tailcut._mapped_indices import IndexWatch
from tailcut._messages import logger, name_sample
from tailcut._metrics import serve_metrics
from tailcut._options import CacheOptions, DatasetOptions, Mirrors, PathLike, Share, Size, Time
from tailcut._warming import warm_report

Which = SupportsIndex | PathLike
"""A sample's index, or its key, path or URL."""

_KEYS_AT_A_TIME = 4096
# Iteration reads ahead by twice what it has served, within these samples and bytes.
_LEAST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 32, 4096, 32 << 20


class Dataset:
    """The samples at a path or URL, read through the node's cache.

    ``data[i]`` and ``data[key]`` are exact. They return ``{"__key__": ..., "__index__": ...,
    **fields}``, or what `transform` makes of that. A dataset can be forked, pickled and shared
    between threads. Arguments that are left out come from ``TAILCUT_*`` variables, as for the
    command.

    Args:
        location: A folder or prefix, a manifest, a shard or a zip archive, a pattern like
            ``a-{00..15}.tar``, or a list of shards.
        cache_dir: A folder on a local disk. The default is ``~/.cache/tailcut``.
        cache_size: The folder's limit, like ``"500GiB"``. 0 keeps nothing on disk.
        transform: Applied to each sample.
        format: ``"auto"``, ``"files"``, ``"webdataset"``, ``"tfrecord"``, ``"ffrecord"``,
            ``"arrow"``, ``"parquet"``, ``"mds"``, ``"jsonl"``, ``"csv"``, ``"text"``, ``"npy"``,
            ``"tokens"`` or ``"zip"``.
        split: One split of a folder that holds several, like ``"train"``, or ``"all"``.
        columns: The only columns, or WebDataset members, to read.
        dtype, sequence_length: The type of a token file's tokens, unless the file says it, and
            how many make a sample.
        stride: How many tokens apart samples start. The default is their length.
        keys: The files' or shards' keys, or the path of a file with one on each line. Nothing is
            listed then, and ``data[i]`` is ``keys[i]``. A cached file is checked once in a run.
        include: Globs, of which a key must match one.
        exclude: Globs, of which a key must match none.
        refresh: Whether to list again: ``"auto"``, ``"always"`` or ``"never"``, which also
            vouches for the cached files of `keys`.
        engine: ``"sled"`` or ``"rocksdb"``, for a new cache folder.
        mmap: Map all cached samples. Repeats beyond 2 GiB are read faster, but a disk error ends
            the process.
        group: A Valkey or Redis that the site's nodes share, like ``"redis://cache:6379"``.
            Its password may be in ``TAILCUT_GROUP_PASSWORD``.
        mirror: One or more copies of the dataset's folder, of which the fastest is read. Settings
            follow commas, as in ``"s3://site/train,profile=site"``.
        trust_mirror: Vouch for mirrors that ``tailcut mirror`` did not make.
        hedge_budget: Hedges as a share of reads. The default is ``"5%"``.
        concurrency: The ceiling on reads in flight in each process.
        timeout: How long a read may make no progress. The default is a minute.
        storage_options: Values for the stores' usual variables, like ``AWS_ENDPOINT_URL``.
        max_replace: The share of `get_or_substitute`'s calls that may return a stand-in.
        replace_within_class: Draw stand-ins from the late sample's top folder.
        seed: The seed of `get_or_substitute`'s draws.
        metrics: A port or ``"HOST:PORT"`` for `tailcut.serve_metrics`. Off by default.
    """

    # For a subclass that has rules of its own for hidden and unfinished files.
    _takes_every_file = False
    _watch: IndexWatch | None = None
    _given_root: str | None = None

    def __init__(
        self,
        location: PathLike | Iterable[PathLike],
        cache_dir: PathLike | None = None,
        cache_size: Size | None = None,
        transform: Callable[[Any], Any] | None = None,
        *,
        format: str | None = None,
        split: str | None = None,
        columns: str | Iterable[str] | None = None,
        dtype: object = None,
        sequence_length: int | None = None,
        stride: int | None = None,
        keys: Iterable[str] | PathLike | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        refresh: str | None = None,
        engine: str | None = None,
        mmap: bool | None = None,
        group: str | None = None,
        mirror: Mirrors | None = None,
        trust_mirror: bool | None = None,
        hedge_budget: Share | None = None,
        concurrency: int | None = None,
        timeout: Time | None = None,
        storage_options: Mapping[str, str] | None = None,
        max_replace: Share | None = None,
        replace_within_class: bool = False,
        seed: int = 0,
        metrics: int | str | None = None,
    ) -> None:
        if not isinstance(location, str | os.PathLike):
            if keys is not None:
                raise ValueError("a list of shards is a key list already; leave out keys=")
            location, keys = folder_and_keys(
                sorted(location) if isinstance(location, Set) else location
            )
            if all(key.lower().endswith(".zip") for key in keys):
                format = options.given("format", format) or "zip"
        elif isinstance(keys, str | os.PathLike):
            keys = _native.parse_key_list(Path(keys).read_bytes())
        elif isinstance(keys, set | frozenset):
            # A set has another order in each process.
            keys = sorted(keys)
        format = options.given("format", format) or "auto"
        if (address := options.given("metrics", metrics)) is not None:
            serve_metrics(address)
        self.transform = transform
        self._handle = DatasetHandle(
            CacheOptions.of(locals()),
            DatasetOptions(
                **vars(options.SourceOptions.of(location, locals())),
                exclude=options.names(options.given("exclude", exclude) or ()),
                split=options.maybe(str, options.given("split", split)),
                every_file=self._takes_every_file,
                format=None if format == "auto" else format,
                columns=options.maybe(options.names, columns),
                dtype=options.maybe(options.dtype_name, options.given("dtype", dtype)),
                sequence_length=options.count_setting("sequence_length", sequence_length),
                max_replace=options.setting("max_replace", options.share, max_replace),
                replace_within_class=replace_within_class,
                stride=options.count_setting("stride", stride),
                seed=options.count("seed", seed),
            ),
            None if keys is None else [os.fspath(key) for key in keys],
        )
        self._len = len(self._handle.inherited)
        # It may be spelled otherwise than the root, as through a link. A URL may hold a secret.
        if not _native.is_url(os.fspath(location)):
            self._given_root = options.absolute(location)
        if format == "auto":
            logger.info("reading %s as %s", self.root, self.format)

    def __len__(self) -> int:
        return self._len

    def __getitem__(self, which: Which | slice) -> Any:
        if isinstance(which, slice):
            return self.__getitems__(range(len(self))[which])
        return self._finish(self._handle.get().get(self._to_read(which), None), which)

    def __getitems__(self, many: Sequence[Which]) -> list[Any]:
        """A batch, with its misses read side by side. `DataLoader` calls this."""
        if type(self).__getitem__ is not Dataset.__getitem__:
            # A subclass's own __getitem__ must not be bypassed, and may take other indices.
            with suppress(LookupError, TypeError):
                self.prefetch(many)
            return [self[which] for which in many]
        samples = self._handle.get().get_many(self._locate_all(many), self._handle.is_a_copy)
        if self.transform is None and type(self)._finish is Dataset._finish:
            return samples
        return list(map(self._finish, samples, many))

    def __iter__(self) -> Iterator[Any]:
        size = (self._handle.inherited.total_size() or self._len << 17) // self._len + 1
        most, asked = max(2, min(_MOST_AHEAD, _BYTES_AHEAD // size)), 0
        for index in range(count := len(self)):
            ahead = min(max(_LEAST_AHEAD, 2 * index), most)
            if asked < min(count, index + ahead // 2):
                # A subclass may take other indices.
                with suppress(LookupError, TypeError):
                    self.prefetch(range(asked, min(count, index + ahead)))
                asked = index + ahead
            yield self[index]

    def __add__(self, other: Any) -> Any:
        from torch.utils.data import ConcatDataset

        both: list[Any] = [self, other]
        return ConcatDataset(both)

    def __contains__(self, key: object) -> bool:
        return is_key(key) and self._index_of(key) is not None

    def select(self, many: Iterable[Which]) -> "Dataset":
        """A dataset of just these samples, in this order, with any repeats.

        Give it to the sampler of a class of your own, to say what each of its items reads.
        """
        return Selection(self, many)

    def open(self, which: Which, mode: str = "rb") -> io.BufferedIOBase:
        """A sample as a binary file that can be sought in. One over 4 MiB is read by range.

        A key that the dataset lacks raises an error that is a `KeyError` and a `FileNotFoundError`.
        """
        if mode != "rb":
            raise ValueError(
                f'a sample opens as "rb", not {mode!r}; for text, use io.TextIOWrapper'
            )
        try:
            index = self._to_read(which)
        except KeyError as error:
            raise MissingFile(*error.args) from None
        return open_file(self._handle, index, self._key(index))

    def get(self, which: Which, deadline: Time | None = None) -> Any:
        """Exactly this sample, or `TimeoutError` at the deadline. The read then goes on."""
        if deadline is None:
            return self[which]
        index, seconds = self._locate(which), options.seconds(deadline)
        return self._finish(self._handle.get().get(index, seconds), which)

    def get_or_substitute(self, which: Which, deadline: Time) -> Any:
        """This sample or, past the deadline, a cached one whose ``__instead_of__`` names it.

        In each process, at most `max_replace` of the calls so far return a stand-in. The others
        wait.
        """
        index, seconds = self._locate(which), options.seconds(deadline)
        return self._finish(self._handle.get().get_or_substitute(index, seconds), which)

    def prefetch(self, many: Iterable[Which]) -> None:
        """Starts to read these samples into the cache, and returns at once."""
        self._handle.get().prefetch([self._locate(which) for which in many])

    def warm(
        self,
        *,
        check: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
    ) -> dict[str, Any]:
        """Fills the cache, or with `check` only counts, as ``tailcut warm --json`` does.

        With `rank` and `world_size`, just the share that this rank's node keeps under
        ``partition="node"``. Samples that fail or do not fit are logged and counted, and do not
        raise.
        """
        if (rank, world_size, ranks_per_node) == (None, None, None):
            return warm_report(self._handle.get().warm(check), check, self.root)
        if rank is None or world_size is None:
            raise ValueError("rank and world_size go together; give both")
        subset = self._subset()
        share = options.LoaderOptions(
            rank=options.count("rank", rank),
            world_size=options.count("world_size", world_size),
            partition="node",
            exchange=0.0,
            ranks_per_node=options.maybe_count("ranks_per_node", ranks_per_node),
            subset=None if subset is None else array("Q", subset).tobytes(),
        )
        text = _native.Loader(self._handle.get(), share, []).warm(check)
        return warm_report(text, check, self.root)

    def copies(self) -> list[dict[str, Any]]:
        """The `name`, `reads` and `resting` of the store and then each mirror, in this process."""
        return list(json.loads(self._handle.get().copies()))

    @property
    def root(self) -> str:
        """The path or URL that the keys are under."""
        return self._handle.inherited.root()

    @property
    def format(self) -> str:
        """How its objects hold samples, such as ``"files"`` or ``"parquet"``."""
        return self._handle.inherited.format()

    @property
    def fingerprint(self) -> str:
        """Names the samples and their order, wherever they are stored."""
        return self._handle.inherited.fingerprint()

    def key(self, index: SupportsIndex) -> str:
        """The key of a sample."""
        return self._key(self._locate(index))

    def keys(self) -> Iterator[str]:
        """Every key, in index order."""
        for start in range(0, self._len, _KEYS_AT_A_TIME):
            yield from self._handle.inherited.keys(start, start + _KEYS_AT_A_TIME)

    def index(self, key: PathLike) -> int:
        """The index of a key, or of a path or URL below the root: the first, if it is repeated."""
        index = self._index_of(key)
        if index is None:
            raise KeyError(self._handle.inherited.no_such_key(os.fspath(key)))
        return index

    def save_manifest(self, path: PathLike) -> None:
        """Writes a manifest to a path or a URL. It opens as this dataset without a listing."""
        self._handle.get().save_manifest(os.fspath(path))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples at {_native.printable(self.root)}>"

    def _locate(self, which: Which) -> int:
        """The sample's index in the manifest."""
        if is_key(which):
            return Dataset.index(self, which)
        return _among(self._len, which)

    def _position(self, which: Which) -> int:
        """Its index here, which a subclass may number otherwise."""
        if is_key(which):
            return self.index(which)
        return _among(len(self), which)

    def _index_of(self, key: PathLike) -> int | None:
        """In the manifest."""
        native, text = self._handle.inherited, os.fspath(key)
        if (index := native.index_of(text)) is not None:
            return index
        keys = list(spellings(text, [self.root, *filter(None, [self._given_root])]))
        if self.format == "zip":
            keys += [re.sub(r"(?i)(?<=\.zip)/", "#", key, count=1) for key in keys]
        found = map(native.index_of, keys)
        return next((index for index in found if index is not None), None)

    def _to_read(self, which: Which) -> int:
        index = self._locate(which)
        if (watch := self._watch) is not None:
            position = index if type(self)._locate is Dataset._locate else self._position(which)
            self._watch = watch if watch.saw(self, position) else None
        return index

    def _locate_all(self, many: Sequence[Which]) -> list[int]:
        # A call for each sample would cost as much as reading a small one.
        if type(self)._locate is Dataset._locate:
            with suppress(TypeError, ValueError):
                indices = list(map(operator.index, many))  # type: ignore[arg-type]
                if min(indices) >= 0 and max(indices) < self._len:
                    return indices
        return [self._locate(which) for which in many]

    def _key(self, located: int) -> str:
        return self._handle.inherited.keys(located, located + 1)[0]

    def _finish(self, sample: dict[str, Any], which: Which) -> Any:
        if self.transform is None:
            return sample
        key = sample["__key__"]
        try:
            return self.transform(sample)
        except Exception as error:
            name_sample(error, key)
            raise

    def _subset(self) -> Sequence[int] | None:
        """Each sample's index in the manifest, where the two differ."""
        return None


class Selection(Dataset):
    """Some samples of another dataset, which reads them and makes of them what it would."""

    def __init__(self, dataset: Dataset, many: Iterable[Which]) -> None:
        if isinstance(many, str | bytes | os.PathLike | Set):
            raise TypeError("select takes a list of keys or indices, in their order")
        chosen = options.plain(many)
        self.dataset, self._len = dataset, dataset._len
        # An array, because a forked worker copies every page of a list whose items it touches.
        self.indices = array("Q", (self._choose(nth, which) for nth, which in enumerate(chosen)))
        self._handle, self._given_root = dataset._handle, dataset._given_root
        self.transform = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: Which | slice) -> Any:
        if isinstance(which, slice):
            return self.__getitems__(range(len(self))[which])
        return self._finish_own(self.dataset[self._inner(which)])

    def __getitems__(self, many: Sequence[Which]) -> list[Any]:
        inner = [self._inner(which) for which in many]
        return list(map(self._finish_own, self.dataset.__getitems__(inner)))

    def __contains__(self, key: object) -> bool:
        return is_key(key) and self._index_of(key) in self._positions

    def get(self, which: Which, deadline: Time | None = None) -> Any:
        return self._finish_own(self.dataset.get(self._inner(which), deadline))

    def get_or_substitute(self, which: Which, deadline: Time) -> Any:
        raise ValueError(
            "a stand-in might be from outside the selection; give it to a tailcut.torch.Sampler, "
            "or open the dataset with keys="
        )

    def warm(
        self,
        *,
        check: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
    ) -> dict[str, Any]:
        if (rank, world_size, ranks_per_node) == (None, None, None):
            rank, world_size, ranks_per_node = 0, 1, 1
        return super().warm(
            check=check, rank=rank, world_size=world_size, ranks_per_node=ranks_per_node
        )

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self.dataset.fingerprint.encode() + self.indices.tobytes()
        ).hexdigest()

    def keys(self) -> Iterator[str]:
        return map(self.dataset.key, self.indices)

    def index(self, key: PathLike) -> int:
        position = self._positions.get(Dataset.index(self, key))
        if position is None:
            raise KeyError(
                f"{os.fspath(key)!r} is not among the {len(self)} samples that were selected"
            )
        return position

    def save_manifest(self, path: PathLike) -> None:
        raise ValueError("a selection has no manifest; save its dataset's, or open one with keys=")

    @cached_property
    def _positions(self) -> dict[int, int]:
        """The first position of each index in the manifest."""
        return {index: position for position, index in reversed(list(enumerate(self._subset())))}

    def _choose(self, nth: int, which: Any) -> int:
        if isinstance(which, bool) or not (is_key(which) or hasattr(which, "__index__")):
            raise TypeError(
                f"select takes keys or indices, and its item {nth} is the {type(which).__name__} "
                f"{which!r:.60}; leave out empty cells, and give a mask as numpy.flatnonzero(mask)"
            )
        return self.dataset._position(which)

    def _inner(self, which: Which) -> int:
        return self.indices[self._position(which)]

    def _finish_own(self, sample: Any) -> Any:
        return sample if self.transform is None else self.transform(sample)

    def _locate(self, which: Which) -> int:
        return self.dataset._locate(self._inner(which))

    def _subset(self) -> Sequence[int]:
        inner = self.dataset._subset()
        return self.indices if inner is None else array("Q", (inner[it] for it in self.indices))


def is_key(which: object) -> TypeGuard[PathLike]:
    """An index is told first, since each sample asks and an abstract class is slow to."""
    return not isinstance(which, int) and isinstance(which, str | os.PathLike)


def _among(count: int, which: Any) -> int:
    index = operator.index(which)
    if not -count <= index < count:
        raise IndexError(f"there is no sample {index} among {count}")
    return index % count
