"""Keyword arguments and variables, in the units that the native module takes."""

import operator
import os
import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

from tailcut import _native

PathLike = str | os.PathLike[str]
Size = int | str
"""Bytes, or text like ``"500GiB"``."""
Time = float | str | timedelta
"""Seconds, or text like ``"250ms"``."""
Share = float | str
"""A fraction, or text like ``"0.01%"``."""
Mirrors = PathLike | Iterable[PathLike]
"""One or more paths or URLs, like ``"s3://site/train,profile=site"``."""

_T = TypeVar("_T")
_U = TypeVar("_U")

# A mirror's own variables have a prefix.
_STORE_VARIABLE = re.compile(
    r"(\w+_)?(AWS_|AZURE_|GOOGLE_|CLOUDSDK_|MSI_|DEFAULT_IDENTITY_|STORAGE_EMULATOR_HOST"
    r"|HF_(TOKEN|HOME|ENDPOINT|HUB_OFFLINE|HUB_DISABLE_IMPLICIT_TOKEN)|HUGGING_FACE_HUB_TOKEN)"
)
# Only what is known to be harmless: a new kind of credential is then left out by default. A key may
# have been pasted into any of them, so the value must look the part too.
_HARMLESS = {
    r".*(_ENDPOINT|_ENDPOINT_URL|_ENDPOINT_URL_S3|_BASE_URL)": r"https?://[^\s@?;=]+",
    r".*(_REGION|_SKIP_SIGNATURE|_METADATA_DISABLED|_ACCOUNT_NAME)": r"[\w-]{1,32}",
    r".*(_FIPS_ENDPOINT|_DUALSTACK_ENDPOINT|_HOSTED_STYLE_REQUEST|_S3_EXPRESS)": r"\w{1,5}",
    r".*_PROFILE": r"[^\n{=]{1,128}",
}
_NAMES_A_FILE = re.compile(r".*(_FILE|_CA_BUNDLE|_APPLICATION_CREDENTIALS)")


def count(name: str, value: int) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << 64:
        raise ValueError(f"{name} is {number}, but must be from 0 to 2**64 - 1")
    return number


def position(name: str, value: int | float) -> int:
    """A count that may be written like ``9e6``."""
    is_whole = isinstance(value, float) and value.is_integer()
    number = operator.index(int(value) if is_whole else value)  # type: ignore[arg-type]
    if not 0 <= number < 1 << 61:
        raise ValueError(f"{name} is {number}, but must be from 0 to 2**61 - 1")
    return number


def maybe_count(name: str, value: int | None) -> int | None:
    return None if value is None else count(name, value)


def size(value: Size) -> int:
    if isinstance(value, str):
        return _native.parse_size(value)
    return count("a size", int(value))


def seconds(value: Time) -> float:
    if isinstance(value, str):
        return _native.parse_time(value)
    try:
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    except OverflowError:
        raise ValueError("the number of seconds is too large") from None


def share(value: Share) -> float:
    return _native.parse_share(value) if isinstance(value, str) else float(value)


def maybe(convert: Callable[[_T], _U], value: _T | None) -> _U | None:
    return None if value is None else convert(value)


def given(name: str, value: _T | None) -> _T | str | None:
    """An argument, or else the variable that the command would read in its place."""
    return os.environ.get(f"TAILCUT_{name.upper()}") or None if value is None else value


def parsed(name: str, convert: Callable[[_T], _U], value: _T | None) -> _U | None:
    """`maybe`, with the keyword in its error."""
    try:
        return maybe(convert, value)
    except (ValueError, OverflowError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(_native.printable(f"{name}={value!r}: {error}")) from None


def setting(name: str, convert: Callable[[_T | str], _U], value: _T | None) -> _U | None:
    """An argument or else its variable, parsed."""
    return parsed(name, convert, given(name, value))


def count_setting(name: str, value: int | None) -> int | None:
    return maybe_count(name, setting(name, int, value))


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def dtype_name(dtype: object) -> str:
    """From text, ``numpy.uint16``, ``numpy.dtype(">u2")`` or ``torch.int32``."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(getattr(dtype, "str", dtype)).removeprefix("torch.")


def absolute(path: PathLike) -> str:
    """A path that survives a change of directory. A URL is left as it is."""
    text = os.fspath(path)
    return text if _native.is_url(text) else local(text)


def local(path: PathLike) -> str:
    """The same, for an argument that must be on this machine, and so refuses a URL."""
    text = _native.local_path(os.path.expanduser(path))
    return os.path.abspath(text) if text else text


def _is_harmless(name: str, value: str) -> bool:
    value = value.strip()
    if not value:
        return True
    if _NAMES_A_FILE.fullmatch(name):
        # A file that is absent may have been named to hide the usual one.
        is_plain = re.fullmatch(r"[/~.][\w./ -]{0,255}", value) is not None
        return is_plain or os.path.exists(value)
    return any(
        re.fullmatch(kind, name) and re.fullmatch(shape, value) for kind, shape in _HARMLESS.items()
    )


def is_on(name: str, value: bool | None) -> bool:
    return str(given(name, value)).lower() in ("1", "true", "yes", "on")


def mirrors(value: Mirrors | None) -> tuple[str, ...]:
    named = given("mirror", value) or ()
    if isinstance(named, str):
        named = named.splitlines()
    texts = [os.fspath(one) for one in ([named] if isinstance(named, os.PathLike) else named)]
    # A path may be followed by a URL, as a setting or as the next of a list.
    return tuple(
        text if any(map(_native.is_url, re.split("[ ,=]", text))) else local(text) for text in texts
    )


@dataclass(frozen=True)
class CacheOptions:
    cache_dir: str
    cache_size: int | None
    engine: str | None
    mmap: bool
    hedge_budget: float | None
    concurrency: int | None
    timeout: float | None
    storage_options: tuple[tuple[str, str], ...] = field(repr=False)
    scratch: bool = False
    """The folder is removed when its last process has left."""
    group: str | None = field(default=None, repr=False)
    group_password: str | None = field(default=None, repr=False)

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "CacheOptions":
        """From a public call's arguments. A variable stands for any that it does not take."""
        get = arguments.get
        # The variables as they are now: a forkserver's workers have those of when it started.
        stores = {name: text for name, text in os.environ.items() if _STORE_VARIABLE.match(name)}
        stores |= {name.upper(): str(text) for name, text in (get("storage_options") or {}).items()}
        return CacheOptions(
            cache_dir=local(given("cache_dir", get("cache_dir")) or _native.default_cache_dir()),
            cache_size=setting("cache_size", size, get("cache_size")),
            engine=given("engine", get("engine")),
            mmap=is_on("mmap", get("mmap")),
            hedge_budget=setting("hedge_budget", share, get("hedge_budget")),
            concurrency=count_setting("concurrency", get("concurrency")),
            timeout=setting("timeout", seconds, get("timeout")),
            storage_options=tuple(sorted(stores.items())),
            group=given("group", get("group")) or None,
            group_password=given("group_password", None),
        )

    def without_secrets(self) -> "CacheOptions":
        harmless = tuple(option for option in self.storage_options if _is_harmless(*option))
        group = maybe(self._without_password, self.group)
        return replace(self, storage_options=harmless, group=group, group_password=None)

    def _without_password(self, url: str) -> str:
        scheme, _, rest = url.partition("://")
        login, _, place = rest.rpartition("@")
        user, colon, _ = login.partition(":")
        # A single word before the @ is the password, unless there is another.
        named = user and (colon or self.group_password)
        return f"{scheme}://{user}:@{place}" if named else f"{scheme}://{place}"


@dataclass(frozen=True)
class SourceOptions:
    """Which objects to read, and from where: for `fetch`, and for a dataset."""

    location: str = field(repr=False)
    include: tuple[str, ...]
    refresh: str
    mirrors: tuple[str, ...] = field(repr=False)
    trust_mirror: bool

    @staticmethod
    def of(location: PathLike, arguments: Mapping[str, Any]) -> "SourceOptions":
        return SourceOptions(
            location=absolute(location),
            include=names(given("include", arguments["include"]) or ()),
            refresh=given("refresh", arguments["refresh"]) or "auto",
            mirrors=mirrors(arguments["mirror"]),
            trust_mirror=is_on("trust_mirror", arguments["trust_mirror"]),
        )


@dataclass(frozen=True)
class DatasetOptions(SourceOptions):
    exclude: tuple[str, ...]
    split: str | None
    every_file: bool
    format: str | None
    columns: tuple[str, ...] | None
    dtype: str | None
    sequence_length: int | None
    max_replace: float | None
    replace_within_class: bool
    seed: int
    stride: int | None = None


@dataclass(frozen=True)
class CheckpointOptions:
    store: str = field(repr=False)
    keep: int | None
    staging_dir: str | None
    upload_rate: int | None
    mirror: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True)
class LoaderOptions:
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    shuffle: str = "full"
    span: int | None = None
    partition: str = "none"
    exchange: float | None = None
    ranks_per_node: int | None = None
    drop_last: bool = False
    shard_order: bool = False
    eval: bool = False
    batch_size: int = 1
    on_late: str | None = None
    deadline: float | None = None
    max_replace: float | None = None
    replace_within_class: bool | None = None
    window: int | None = None
    window_bytes: int | None = None
    lookahead: float | None = None
    epochs: int | None = None
    subset: bytes | None = None
    labels: bytes | None = None
    ledger: str | None = None
    replay: str | None = None
    lanes: int | None = None
    samples: int | None = None
    on_error: str | None = None
    in_batches: bool = False
    opens_files: bool = False
    """The samples may be read with `Dataset.open`, and so only in part."""


def plain(values: Any) -> Any:
    """Tensors hash by identity, and are slow to walk."""
    return (
        values.tolist() if hasattr(values, "tolist") and not isinstance(values, array) else values
    )
