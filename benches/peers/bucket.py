"""The tests' store, under the workloads that the loaders are compared in.

Objects under `files/` are computed, and the rest are the files of a folder.
"""

import random
import time
from pathlib import Path
from typing import Any

from samples import SHARDS
from store import Store

WORKLOADS = ("healthy", "usual", "tail", "sick", "brownout")
LATENCY = (0.03, 0.05)
TAIL_SHARE, TAIL = 0.01, (1, 2)
SICK_SHARE, SICK_SECONDS = 0.002, 5
BROWNOUT_FROM, BROWNOUT_FACTOR = 15, 20


class Bucket(Store):
    """Answers at once until it is told of a workload."""

    def __init__(self, folder: Path, count: int, size: int) -> None:
        super().__init__(folder)
        self._folder, self._samples = folder, self.objects(count, size, name="files")

    def begin(self, workload: str | None, seed: int = 0) -> dict[str, int]:
        """Starts a workload, and returns the requests and bytes of the one before."""
        faults: dict[str, Any] = {
            "seed": seed,
            "latency": LATENCY if workload else (0, 0),
            "usual_latency": workload == "usual",
            "tail": (TAIL_SHARE * (workload == "tail"), *TAIL),
            "slow": self._sick(seed) if workload == "sick" else [],
            "slow_seconds": SICK_SECONDS,
        }
        before = [prefix.counts(reset=True) for prefix in (self._samples, self.files)]
        factor = BROWNOUT_FACTOR if workload == "brownout" else 1
        for prefix in (self._samples, self.files):
            prefix.set(**faults, brownout=(time.monotonic() + BROWNOUT_FROM, factor))
        return {
            "requests": sum(sum(counts["requests"].values()) for counts in before),
            "bytes": sum(counts["bytes"] for counts in before),
        }

    def _sick(self, seed: int) -> list[int | str]:
        """Some files, and the same one shard in each format."""
        draw, count = random.Random(seed), self._samples.count
        sick: list[int | str] = [*draw.sample(range(count), max(1, round(count * SICK_SHARE)))]
        shard = draw.randrange(SHARDS)
        for format in ("tar", "mds", "litdata"):
            paths = [path for path in (self._folder / format).glob("*") if path.suffix != ".json"]
            paths.sort(key=lambda path: (len(path.name), path.name))
            sick += (f"{format}/{path.name}" for path in paths[shard : shard + 1])
        return sick
