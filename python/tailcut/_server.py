"""A script that runs the command from the native module at the path in its first argument.

A job's first batch waits for the cache's owner to start, so this imports none of the package.
"""

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec


def _close_inherited() -> None:
    """A worker's pipes would keep its parent waiting for as long as the server lives."""
    try:
        descriptors = [int(name) for name in os.listdir("/dev/fd")]
    except OSError:
        descriptors = [65535]
    os.closerange(3, max(descriptors) + 1)


def _main(path: str, *arguments: str) -> int:
    _close_inherited()
    os.chdir("/")
    loader = ExtensionFileLoader("_native", path)
    native = loader.create_module(ModuleSpec("_native", loader, origin=path))
    loader.exec_module(native)
    return int(native.main(["tailcut", *arguments]))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
