"""Measures what the command spends on input past its limits, and prints a Markdown table.

python benches/shards/limits.py target/release/tailcut

Each case runs once, with a new cache folder. A compressed shard may expand to 1 GiB before it is
refused, and lines of three bytes are the decoders' slowest case.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "python/tests"))
from store import Store, is_setting, variables

# Run apart, since a child's peak memory starts at its parent's.
WRITE = """
import bz2, lzma, pathlib, numpy, pyarrow, pyarrow.parquet, zstandard
lines = b"{}\\n" * (1 << 24)
for ending, compress in ("zst", zstandard.compress), ("xz", lzma.compress), ("bz2", bz2.compress):
    pathlib.Path(f"bomb.jsonl.{ending}").write_bytes(compress(lines) * 200)
text = pyarrow.DictionaryArray.from_arrays(numpy.zeros(100_000, "int32"), ["x" * (1 << 20)])
pyarrow.parquet.write_table(pyarrow.table([text], ["a"]), "bomb.parquet", store_schema=False)
"""


def run(case: str, *arguments: str, status: int, store: Store | None = None) -> None:
    if store:
        store.take_reads()
    with tempfile.TemporaryDirectory() as cache:
        command = [TAILCUT, *arguments, "--cache-dir", cache, "--cache-size", "8GiB"]
        began = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, ended, usage = os.wait4(child.pid, 0)
        took = time.perf_counter() - began
    wrong = "" if os.waitstatus_to_exitcode(ended) == status else " (wrong status)"
    requests = len(store.take_reads()) if store else ""
    print(f"| {case}{wrong} | {took:.2f} s | {usage.ru_maxrss >> 10} MiB | {requests} |")


def fill(folder: Path, names: list[str], content: bytes) -> None:
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_bytes(content)


def main(root: Path, store: Store) -> None:
    print("| case | time | peak memory | reads |\n|---|---|---|---|")
    run("braces for 16 billion names", "ls", "{0..3999999}{0..3999}.tar", status=2)
    subprocess.run([sys.executable, "-c", WRITE], check=True)
    for ending in ("zst", "xz", "bz2"):
        run(f"9 GiB of lines as `.{ending}`", "ls", f"bomb.jsonl.{ending}", status=1)
    run("98 GiB of text in a row group", "epoch", "bomb.parquet", status=1)

    small, large = ([f"{kind}{n}.jpg" for n in range(300)] for kind in "sl")
    fill(root / "keys", small, bytes(1000))
    fill(root / "keys", large, bytes(10 << 20))
    Path("list").write_text("\n".join(small + large))
    case = "`warm --keys`, 300 files of 1 KB and then 300 of 10 MiB"
    run(case, "warm", "s3://bucket/keys", "--keys", "list", status=0, store=store)
    run("the same from a folder", "warm", "keys", "--keys", "list", status=0)

    fill(root / "gone", [f"{n}.jsonl" for n in range(4)], b'"%s"\n' % (b"x" * 5000) * 5000)
    index = [TAILCUT, "index", "s3://bucket/gone", "-o", "saved", "--cache-size", "0"]
    subprocess.run(index, check=True, capture_output=True)
    for n in range(4):
        (root / "gone" / f"{n}.jsonl").unlink()
    run("an epoch of 4 deleted shards", "epoch", "saved", status=1, store=store)


if __name__ == "__main__":
    TAILCUT = os.path.abspath(sys.argv[1])
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch, Store(Path(scratch), (0.03, 0.05)) as served:
        os.environ.update(variables(served.endpoint))
        os.chdir(scratch)
        main(Path(scratch), served)
