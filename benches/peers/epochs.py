"""One epoch of one loader from the store."""

import math
import statistics
import time
from pathlib import Path

from corpus import Corpus
from loaders import LOADERS, Job
from runs import Figures, scratch
from samples import MIB, SHARDS, SIZES

STEP, STEPS, PACED = 0.05, 600, 100
_FLAT_OUT = {"3KiB": 19_200, "110KiB": 4_800, "3MiB": 192}


def batch_size(size: int) -> int:
    return 32 if size < MIB else 2


def corpus_of(home: Path, size: str, stepped: bool) -> Corpus:
    count = STEPS * batch_size(SIZES[size]) if stepped else _FLAT_OUT[size]
    return Corpus(home, count, SIZES[size])


def measure(
    home: Path,
    kind: str,
    size: str,
    workload: str,
    loader: str,
    setting: int,
    seed: int,
    idle_to_beat: float = math.inf,
) -> Figures:
    """`kind` is `cold`, `flat out` (with no step) or `half` (the second epoch, with half the room).

    The clock starts before the dataset is opened. An epoch is given up once it has been idle for
    longer than `idle_to_beat`, and has no figure but that.
    """
    corpus = corpus_of(home, size, kind != "flat out")
    batch, room = batch_size(corpus.size), corpus.bytes // 2 if kind == "half" else 3 * corpus.bytes
    with corpus.bucket() as bucket, scratch(home) as cache:
        bucket.begin(None if kind == "half" else workload, seed)
        began, before = time.perf_counter(), 0
        job = Job(corpus, bucket.endpoint, cache, room, batch, seed)
        epoch = LOADERS[loader].open(job, LOADERS[loader].settings[setting])
        if kind == "half":
            # The first epoch is hurried through, but ends at the training's pace.
            for step, _ in enumerate(epoch(0)):
                time.sleep(STEP * (step >= STEPS - PACED))
            before = bucket.begin(workload, seed)["bytes"]
            began = time.perf_counter()
        batches, busy, first, ended = [], 0.0, None, began
        for numbers in epoch(int(kind == "half")):
            got = time.perf_counter()
            if (idle := got - began - busy) > idle_to_beat:
                return {"idle": idle}
            first = first or got
            if kind != "flat out":
                time.sleep(STEP * len(numbers) / batch)
            ended = time.perf_counter()
            busy += ended - got
            batches.append(numbers)
        counts = bucket.begin(None)
    served = [number for numbers in batches for number in numbers]
    if first is None or len(served) != corpus.count:
        raise RuntimeError(f"{loader} served {len(served)} of {corpus.count} samples")
    stored = corpus.stored_bytes(LOADERS[loader].format)
    return {
        "seconds": ended - began,
        "idle": ended - began - busy,
        "utilisation": busy / (ended - began),
        "first": first - began,
        "requests": counts["requests"] / corpus.count,
        "read": counts["bytes"] / stored,
        "read before": before / stored,
        "missed": corpus.count - len(set(served)),
        "shards": statistics.mean(
            len({number * SHARDS // corpus.count for number in numbers}) for numbers in batches
        ),
    }
