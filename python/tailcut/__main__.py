"""The `tailcut` command."""

import signal
import sys

from tailcut import _native


def main() -> int:
    # Python's handler only sets a flag, which nothing would look at until the command is over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["tailcut", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
