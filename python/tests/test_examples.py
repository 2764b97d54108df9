"""The example, on real images from a real S3 server."""

import importlib
import io
import json
import os
import re
import runpy
import signal
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import tailcut
import torch
from minio_server import free_port, minio_with
from PIL import Image
from processes import PATIENCE, eventually, run
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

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
        script += ["--checkpoints", "s3://bucket/run", "--save-every", 32]
        done = run(*torchrun, "--master-port", free_port(), *script, patience=240)
        assert done.returncode == 0, done.stderr
        with tailcut.Checkpoints("s3://bucket/run") as checkpoints:
            assert [it.name for it in checkpoints.list()] == ["step-64", "step-96"]

    line = r"epoch \d: .* (\d+) of (\d+) test images right.* (\d+) of 2000 samples were cached"
    first, _, last = [tuple(map(int, found)) for found in re.findall(line, done.stdout)]
    # An odd count, so that padding would show. Guessing gets 50 right.
    assert first[1] == last[1] == 501
    assert last[0] > 250
    # A few may have been read ahead for the last epoch before the other rank came to them, and are
    # no hits there. With a cache for each rank, a quarter would be missing.
    assert last[2] > 1800


def test_training_goes_on_after_a_kill_and_a_sigterm_as_if_there_were_none(folder, start):
    # An optimiser imports this, which would take each rank several seconds.
    importlib.import_module("torch._dynamo")
    # An image's brightness is its number. An epoch is 8 steps of 2 ranks with 4 images each.
    for number in range(64):
        for split in ("train", "test")[: 1 + (number < 4)]:
            (folder / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (28, 28), number).save(folder / split / f"{number % 2}/{number}.png")

    def rank_of_a_job(rank, port, store, stop_at, how):
        def note(module, inputs):
            if not isinstance(module, DistributedDataParallel):
                return
            steps.append([round(float(image.mean()) * 255) for image in inputs[0]])
            with open(f"{port}-{rank}", "a") as log:
                print(steps[-1], file=log)
            if len(steps) == stop_at and how == signal.SIGKILL:
                Path(f"{port}-{rank}-stopped").touch()
                time.sleep(PATIENCE)
            elif len(steps) == stop_at and rank == 1:
                # A scheduler signals the workers too. Here, only one rank gets it in time.
                os.killpg(os.getpid(), how)

        os.setpgrp()
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", TAILCUT_ON_LATE="wait")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        options = f"--epochs 2 --batch-size 4 --workers 1 --save-every 4 --checkpoints {store}"
        sys.argv, steps = ["train.py", str(folder), *options.split()], []
        register_module_forward_pre_hook(note)
        try:
            runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
        except SystemExit as ending:
            return ending.code

    def job(store, stop_at=None, how=None):
        port = free_port()
        ranks = [start(rank_of_a_job, rank, port, store, stop_at, how) for rank in range(2)]
        if how == signal.SIGKILL:
            eventually(lambda: len(list(folder.glob(f"{port}-*-stopped"))) == 2)
            for rank in ranks:
                os.killpg(rank.pid, how)
                rank.kill()
        else:
            assert [rank.result() for rank in ranks] == [how and 128 + how] * 2
        logs = [Path(f"{port}-{rank}").read_text().splitlines() for rank in range(2)]
        return [json.loads(first) + json.loads(second) for first, second in zip(*logs, strict=True)]

    def weights(store):
        with tailcut.Checkpoints(store) as checkpoints:
            return torch.load(checkpoints.fetch("step-16") / "state.pt")["model"]

    undisturbed = job("calm")
    assert sorted(number for step in undisturbed[:8] for number in step) == list(range(64))
    # Step 4 is saved and 5 is lost; the SIGTERM comes in step 6; the kill just after the epoch.
    assert job("rough", 6, signal.SIGKILL) == undisturbed[:6]
    assert job("rough", 2, signal.SIGTERM) == undisturbed[4:6]
    assert job("rough", 4, signal.SIGKILL) == undisturbed[6:10]
    assert job("rough") == undisturbed[8:]
    torch.testing.assert_close(weights("rough"), weights("calm"))


def test_a_language_model_that_is_killed_on_two_ranks_has_the_same_steps_on_three(folder, start):
    importlib.import_module("torch._dynamo")
    for name, text in (("prose", importlib.__doc__ * 300), ("code", Path(__file__).read_text())):
        (folder / name).mkdir()
        (folder / name / "all.txt").write_text(text)

    def rank_of_a_job(rank, size, port, store, stop_at):
        def note(module, inputs):
            if isinstance(module, DistributedDataParallel):
                steps.append(inputs[0].tolist())
                Path(f"{port}-{rank}").write_text(json.dumps(steps))
                if len(steps) == stop_at:
                    Path(f"{port}-{rank}-stopped").touch()
                    time.sleep(PATIENCE)

        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        options = f"{store} prose=0.7 code=0.3 --steps 20 --global-batch 12 --save-every 5"
        sys.argv, steps = ["mixture.py", *options.split()], []
        register_module_forward_pre_hook(note)
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLES / "mixture.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed.getvalue())]

    def job(store, size, stop_at=None):
        port = free_port()
        ranks = [start(rank_of_a_job, rank, size, port, store, stop_at) for rank in range(size)]
        if stop_at:
            eventually(lambda: len(list(folder.glob(f"{port}-*-stopped"))) == size)
        losses, *_ = [rank.kill() if stop_at else rank.result() for rank in ranks]
        logs = [json.loads(Path(f"{port}-{rank}").read_text()) for rank in range(size)]
        dealt = (zip(*step, strict=True) for step in zip(*logs, strict=True))
        return [[row for turn in step for row in turn] for step in dealt], losses

    undisturbed, losses = job("calm", 1)
    assert losses[-1] < losses[0] - 1
    assert job("rough", 2, stop_at=13)[0] == undisturbed[:13]
    steps, later_losses = job("rough", 3)
    assert steps == undisturbed[10:]
    assert later_losses == pytest.approx(losses[10:], abs=0.01)
