"""The `tailcut` command."""

import sys

from tailcut import _native


def main() -> int:
    return _native.main(["tailcut", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
