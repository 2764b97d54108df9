"""The scripts that people already have, each with a few lines changed."""

import importlib
import json
import os
import shutil
import time
from itertools import chain
from pathlib import Path

import pytest
import tailcut
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from media import (
    Counted,
    distinct_bytes,
    example,
    without_tailcut,
    write_pairs,
    write_recordings,
    write_videos,
)
from minio_server import free_port
from PIL import Image
from processes import PATIENCE, eventually
from tiny_models import save_classifier
from torch.nn.modules.module import register_module_forward_pre_hook

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize(
    ("name", "most"),
    [("segmentation", 4), ("speech", 4), ("video", 4), ("finetune", 3), ("lightning_ranks", 3)],
)
def test_few_lines_differ_from_the_script_without_tailcut(name, most):
    text, changed = without_tailcut(name)
    assert changed == most
    assert "tailcut" not in text
    assert ".files" not in text


@pytest.mark.parametrize("packed", ["", ".zip"])
def test_segmentation_gets_each_picture_once_with_its_mask(folder, bucket, packed, capsys):
    write_pairs(folder / "pets", 96)
    shutil.make_archive(folder / "pets", "zip", folder / "pets")
    url = bucket.url(folder / f"pets{packed}")

    def pairs(loader):
        rows = (zip(pictures, masks, strict=True) for pictures, masks in loader)
        return sorted((a.numpy().tobytes(), b.numpy().tobytes()) for row in rows for a, b in row)

    loader = example("segmentation").load(url)
    assert pairs(loader) == pairs(example("segmentation", plain=True).load(folder / "pets"))
    assert loader.sampler.stats()["samples"] == 96
    bucket.take_reads()
    example("segmentation").main(url)
    assert "epoch 1: loss" in capsys.readouterr().out
    # Only the look at an archive that stands for a listing.
    assert [read for read in bucket.take_reads() if read.size > 1] == []


def test_speech_gets_every_batch_whole_while_one_of_them_is_late(folder, bucket, capsys):
    write_recordings(folder / "speech", 200)

    def batches(loader):
        return ((waves.shape, waves.numpy().tobytes(), labels.tolist()) for waves, labels in loader)

    plain = example("speech", plain=True).load(folder / "speech")
    expected, first = list(batches(plain)), next(iter(plain.batch_sampler))
    bucket.files.set(held=[f"speech/audio/{first[3]}.flac"])
    served = []
    for batch in batches(example("speech").load(bucket.url(folder / "speech"))):
        served.append(batch)
        bucket.files.set(held=[])
    assert served[0] != expected[0]
    assert sorted(served) == sorted(expected)
    example("speech").main(bucket.url(folder / "speech"))
    assert "epoch 1: loss" in capsys.readouterr().out


def test_video_fetches_under_twice_what_the_decoder_asks_for(folder, bucket, start, capsys):
    write_videos(folder / "videos", 4, seconds=24)
    url = bucket.url(folder / "videos")

    # In a child, since a process that has decoded cannot fork workers that do.
    def decode():
        asked, opened = [], tailcut.Dataset.open
        os.environ["TAILCUT_HEDGE_BUDGET"] = "0"
        tailcut.Dataset.open = lambda *given: Counted(opened(*given), asked)
        loader = example("video").load(url)
        torch.manual_seed(0)
        clips = [loader.dataset[index] for index in loader.sampler]
        plain = example("video", plain=True).Clips(folder / "videos")
        torch.manual_seed(0)
        assert all(torch.equal(clip, plain[0]) for clip in clips)
        return distinct_bytes(asked)

    asked, fetched = start(decode).result(), sum(read.size for read in bucket.take_reads())
    assert fetched < 2 * asked + 4 * (64 << 10)
    assert fetched < (folder / "videos/0.mp4").stat().st_size
    example("video").main(url)
    assert "epoch 1: loss" in capsys.readouterr().out


def stop_here(name):
    Path(name).touch()
    time.sleep(PATIENCE)


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_the_trainer_is_killed_and_trains_on_each_sample_once(folder, bucket, start, ending):
    import pyarrow.parquet

    importlib.import_module("torch._dynamo")
    tokenizer = save_classifier(folder / "model")
    (folder / "reviews").mkdir()
    for name, numbers in {"train-0": range(50), "train-1": range(50, 96), "test": range(9)}.items():
        rows = [{"text": str(number), "label": number % 2} for number in numbers]
        path = folder / f"reviews/{name}.{ending}"
        if ending == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=16)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    script = example("finetune")

    def fine_tune(log, stop_at):
        def note(module, inputs):
            if getattr(module, "num_embeddings", 0) == len(tokenizer):
                texts = tokenizer.batch_decode(inputs[0], skip_special_tokens=True)
                steps["train" if module.training else "test"].append(list(map(int, texts)))
                Path(log).write_text(json.dumps(steps))
                if len(steps["train"]) == stop_at:
                    stop_here(f"{log}-stopped")

        steps = {"train": [], "test": []}
        register_module_forward_pre_hook(note)
        script.main("model", bucket.url(folder / "reviews"), "output")

    killed = start(fine_tune, "first", 8)
    eventually(Path("first-stopped").exists)
    killed.kill()
    start(fine_tune, "second", None).result()
    first, second = (json.loads(Path(log).read_text()) for log in ("first", "second"))
    # Step 5 was saved.
    trained = list(chain(*first["train"][:5], *second["train"]))
    assert sorted(trained[:96]) == sorted(trained[96:]) == list(range(96))
    assert trained[:96] != trained[96:]
    assert list(chain(*second["test"])) == list(range(9)) * 2


def test_lightning_is_killed_and_goes_on_from_the_store_on_a_new_node(folder, proxy, start):
    importlib.import_module("torch._dynamo")
    # An image's brightness is its number. An epoch is 8 steps of 2 ranks with 8 images each.
    for number in range(128):
        (folder / f"train/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (28, 28), number).save(folder / f"train/{number % 2}/{number}.png")
    script = example("lightning_ranks")

    def rank_of_a_job(node, rank, port, stop_at):
        def note(module, inputs):
            if isinstance(module, torch.nn.Linear):
                steps.append([round(float(image[0]) * 255) for image in inputs[0]])
                Path(f"{rank}.json").write_text(json.dumps(steps))
                if len(steps) == stop_at:
                    stop_here(f"{rank}-stopped")

        os.setpgrp()
        os.chdir(node)
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TAILCUT_CACHE_DIR=str(node / "cache"))
        assert LightningEnvironment().creates_processes_externally
        steps = []
        register_module_forward_pre_hook(note)
        script.main(str(folder / "train"), proxy.url)

    def names():
        with tailcut.Checkpoints(proxy.url) as checkpoints:
            return sorted(it.name for it in checkpoints.list() if it.state == "committed")

    def job(node, stop_at=None):
        node.mkdir()
        port = free_port()
        ranks = [start(rank_of_a_job, node, rank, port, stop_at) for rank in range(2)]
        if stop_at:
            eventually(lambda: len(list(node.glob("*-stopped"))) == 2 and "last.ckpt" in names())
        for rank in ranks:
            os.killpg(rank.pid, 9) if stop_at else rank.result()
        logs = [json.loads((node / f"{rank}.json").read_text()) for rank in range(2)]
        return [first + second for first, second in zip(*logs, strict=True)]

    trained = list(chain(*job(folder / "old", stop_at=7)[:5], *job(folder / "new")))
    assert sorted(trained[:128]) == sorted(trained[128:]) == list(range(128))
    assert names() == ["epoch=1-step=15.ckpt", "last.ckpt"]
    assert not list(folder.glob("*/checkpoints/*"))
