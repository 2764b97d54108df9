"""The example, on real images from a real S3 server."""

import re
import sys
from pathlib import Path

from minio_server import free_port, minio_with
from processes import run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_two_ranks_learn_fashion_mnist_from_s3(folder, monkeypatch):
    images = folder / "images"
    limits = ["--train", 2000, "--test", 501]
    written = run(sys.executable, EXAMPLES / "fashion_mnist.py", images / "fashion", *limits)
    assert written.returncode == 0, written.stderr
    assert len(list((images / "fashion/train").iterdir())) == 10

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    with minio_with(images, folder / "minio") as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        script = [EXAMPLES / "train.py", "s3://bucket/fashion", "--epochs", 3, "--workers", 1]
        done = run(*torchrun, "--master-port", free_port(), *script, patience=240)
    assert done.returncode == 0, done.stderr

    line = r"epoch \d: .* (\d+) of (\d+) test images right.* (\d+) of 2000 samples were cached"
    first, _, last = [tuple(map(int, found)) for found in re.findall(line, done.stdout)]
    # An odd count, so that padding would show. Guessing gets 50 right.
    assert first[1] == last[1] == 501
    assert last[0] > 250
    # What the first epoch read ahead for the second does not count as a hit there.
    assert last[2] == 2000
