"""The Hugging Face `Trainer`, with the line that adopts it."""

from itertools import chain
from pathlib import Path

import pytest
import tailcut
import torch
from loading import SHORT, release_and_cache, with_late
from processes import command_json, eventually
from ranks import is_whole
from tailcut.torch import Sampler, adopt
from transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

COUNT = 96


class Stop(Exception):
    pass


class Model(torch.nn.Module):
    def __init__(self, stop_at=None):
        super().__init__()
        self.layer, self.seen, self.stop_at = torch.nn.Linear(1, 1), [], stop_at

    def forward(self, input_ids, labels):
        if self.training:
            if len(self.seen) == self.stop_at:
                raise Stop
            self.seen.append(labels.tolist())
        return {"loss": self.layer(labels.float()[:, None]).mean() * 0, "logits": labels}


def encode(sample):
    return {"input_ids": [0] * (1 + sample["__index__"] % 5), "labels": sample["__index__"]}


def collate(rows):
    return {"input_ids": torch.zeros(1), "labels": torch.tensor([it["labels"] for it in rows])}


def trainer_of(data, stop_at=None, size=4, **options):
    defaults = {"num_train_epochs": 2, "save_steps": 3, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments("output", size, **{**defaults, **options})
    return Trainer(Model(stop_at), arguments, collate, data)


def train(trainer, resume=None):
    """Each batch that it trained on."""
    if trainer.model.stop_at is None:
        trainer.train(resume_from_checkpoint=resume)
    else:
        with pytest.raises(Stop):
            trainer.train(resume_from_checkpoint=resume)
    return trainer.model.seen


def are_two_epochs(*ranks):
    half = len(ranks[0]) // 2
    halves = [rank[:half] for rank in ranks], [rank[half:] for rank in ranks]
    return all(is_whole(*chain(*it), count=COUNT) for it in halves) and halves[0] != halves[1]


@pytest.mark.parametrize(
    "options",
    [
        {"dataloader_num_workers": 1},
        {"gradient_accumulation_steps": 2},
        {"train_sampling_strategy": "group_by_length"},
    ],
    ids=lambda options: min(options),
)
def test_a_resume_serves_what_was_not_trained_on(store, options):
    data = tailcut.Dataset(store.objects(COUNT).url, transform=encode)
    each = options.get("gradient_accumulation_steps", 1)
    # In mid-epoch, at the end of one, and in the next.
    seen, saved = [], 0
    for step in (3, 24 // each, 24 // each + 3):
        trainer = adopt(trainer_of(data, (step - saved) * each + 1, **options))
        seen += train(trainer, resume=bool(saved))[:-1]
        saved = step
    assert are_two_epochs(seen + train(adopt(trainer_of(data, **options)), resume=True))


def test_two_ranks_resume_after_swaps_on_two_or_on_one(store, job):
    objects = store.objects(COUNT)
    absent = tailcut.Dataset(f"{objects.url}-absent", keys=list(map(str, range(COUNT))))
    late = list(Sampler(absent, seed=42, on_late="wait"))[2:5]
    data = with_late(objects, late, transform=encode)

    def run(join, stop_at=None, resume=None):
        join()
        return train(adopt(trainer_of(data, stop_at), deadline=SHORT), resume)

    before = [seen[:3] for seen in job(lambda join: run(join, stop_at=4))]
    assert not set(late) & set(chain(*chain(*before)))
    release_and_cache(objects, data)
    after = job(lambda join: run(join, resume="output/checkpoint-3"))
    assert are_two_epochs(before[0] + after[0], before[1] + after[1])
    alone = train(adopt(trainer_of(data, size=8)), "output/checkpoint-3")
    assert is_whole(*chain(*before), *alone[:9], count=COUNT)
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        train(adopt(trainer_of(data, size=4)), "output/checkpoint-3")


def test_a_checkpoint_without_the_samplers_place_is_refused_in_mid_epoch(store):
    data = tailcut.Dataset(store.objects(COUNT).url, transform=encode)
    train(trainer_of(data, stop_at=25))
    with pytest.raises(ValueError, match="which samples were trained on"):
        train(adopt(trainer_of(data)), "output/checkpoint-3")
    assert is_whole(*train(adopt(trainer_of(data)), "output/checkpoint-24"), count=COUNT)


def test_predictions_of_two_ranks_are_read_ahead_and_come_once_and_in_order(store, job):
    data = tailcut.Dataset(store.objects(37).url, transform=encode)

    def predict(join):
        join()
        trainer = adopt(trainer_of(None), ledger="{rank}.jsonl")
        return trainer.predict(data).predictions.tolist()

    assert job(predict) == [list(range(37))] * 2
    assert all('"tail":"keep"' in Path(f"{rank}.jsonl").read_text() for rank in range(2))


def test_each_of_several_evaluation_sets_is_described_by_its_name(store):
    files = tailcut.Dataset((objects := store.objects(40)).url)
    trainer, rows = trainer_of(None), [{"labels": 0}] * 8
    trainer.eval_dataset = {"a": rows, "b": list(rows)}
    adopt(trainer, eval_data={"a": files.select([3] * 8), "b": files.select([5] * 8)})
    assert {"eval_a_loss", "eval_b_loss"} <= trainer.evaluate().keys()
    eventually(lambda: set(objects.reads()) == {3, 5})


def test_a_class_of_ones_own_is_described_and_its_steps_are_timed(store):
    files = tailcut.Dataset(store.objects(2 * COUNT).url)

    class Even(torch.utils.data.Dataset):
        def __len__(self):
            return COUNT

        def __getitem__(self, index):
            return {
                "input_ids": [],
                "labels": int.from_bytes(files.open(2 * index).read(8), "little") // 2,
            }

    with pytest.raises(TypeError, match="train_data="):
        adopt(trainer_of(Even()))
    with pytest.raises(ValueError, match="train_data has 2 items"):
        train(adopt(trainer_of(Even()), train_data=files.select([0, 2])))
    described = {"train_data": files.select(range(0, 2 * COUNT, 2)), "ledger": "ledger"}
    assert are_two_epochs(train(adopt(trainer_of(Even(), save_steps=99), **described)))
    report = command_json("report", "ledger")
    assert (report["steps"], [it["samples"] for it in report["epochs"]]) == (48, [COUNT, COUNT])
