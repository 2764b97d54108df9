"""Keys as scripts spell them: paths from an annotation file, and lists of URLs."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import takewhile

from tailcut import _native
from tailcut._options import PathLike, absolute


def spellings(text: str, roots: Iterable[str]) -> Iterator[str]:
    """The keys that `text` may mean, the likeliest first. `roots` are what it may start with."""
    yield text
    path = text.strip().removeprefix("\ufeff").replace("\\", "/")
    whole = path if _native.is_url(path) else os.path.abspath(path)
    below = [whole[len(root) + 1 :] for root in roots if whole.startswith(f"{root}/")]
    # `pathlib` drops one of a URL's slashes.
    mangled = (root.replace("://", ":/") for root in roots if "://" in root)
    below += [path[len(root) + 1 :] for root in mangled if path.startswith(f"{root}/")]
    for key in map(posixpath.normpath, [path, *below]):
        yield key
        # macOS keeps accents apart from their letters in the names of files.
        yield from (
            unicodedata.normalize(form, key) for form in ("NFC", "NFD") if not key.isascii()
        )


def folder_and_keys(locations: Iterable[PathLike]) -> tuple[str, list[str]]:
    """The folder that these files or shards have in common, and each one's whole path or URL."""
    texts = [absolute(it) for given in locations for it in _native.expand_braces(os.fspath(given))]
    if not texts:
        raise ValueError("the list of shards is empty; check what made it")
    paths = [text.partition("?")[0] if _native.is_url(text) else text for text in texts]
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    folder = "/".join(first for first, *_ in takewhile(lambda it: len(set(it)) == 1, levels))
    if any(map(_native.is_url, texts)) and not folder.partition("://")[2]:
        raise ValueError(
            "the list has shards of several buckets or hosts; open a dataset for each, and join "
            "them with ConcatDataset or tailcut.Mix"
        )
    return folder or "/", texts
