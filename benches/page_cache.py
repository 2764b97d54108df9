"""Puts the machine's memory in the state that it has on a node that has been training."""

import os
import re
from pathlib import Path


def fill_page_cache(folder: Path) -> None:
    """With the holes of a sparse file in `folder`. A virtual machine may give free memory back to
    its host, and then takes several times as long to fill it, by how long it has been free."""
    [kib] = re.findall(r"MemFree:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    with (folder / "holes").open("ab+", buffering=0) as file:
        start, room = file.seek(0, os.SEEK_END), bytearray(1 << 20)
        file.truncate(start + (int(kib) << 10))
        file.seek(start)
        while file.readinto(room):
            pass
