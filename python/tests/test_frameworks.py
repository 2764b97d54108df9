"""Two ranks over gloo: bare, under Lightning and under Accelerate."""

from operator import itemgetter

import accelerate
import lightning
import pytest
import tailcut.torch
import torch
import torch.distributed
from lightning.pytorch.plugins.environments import LightningEnvironment
from loading import SHORT, indices, loader_of, planned, with_late
from tailcut.torch import Sampler
from torch.utils.data import DataLoader

COUNT = 80


@pytest.fixture
def late(store):
    """A dataset of indices, and two of them that never arrive."""
    objects = store.objects(COUNT)
    late = planned(objects, num_replicas=2, rank=1)[1:3]
    return with_late(objects, late, transform=itemgetter("__index__")), late


def check_epochs(ranks, late):
    """`ranks` has, for each rank and epoch, the indices that were trained on."""
    for first, second in zip(*ranks, strict=True):
        assert len(first) == len(second) == COUNT // 2
        assert set(first + second) == set(range(COUNT)) - set(late)
    assert all(len(epochs) == 2 and epochs[0][:20] != epochs[1][:20] for epochs in ranks)


def test_ranks_that_must_agree_wait_by_default(store, job, caplog):
    objects = store.objects(COUNT)
    plan = planned(objects)
    data = with_late(objects, plan[:1])
    objects.set(held=[], slow=plan[:1], slow_seconds=1)

    def peer(join):
        join()
        sampler = Sampler(data, num_replicas=1, rank=0, deadline=SHORT, max_replace=1)
        return indices(loader_of(data, sampler)), caplog.text.count("process group has 2 ranks")

    assert job(peer) == [(plan, 1)] * 2


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = [[], []]

    def training_step(self, batch):
        self.seen[self.current_epoch] += batch.tolist()
        return self.layer(batch.float()[:, None]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_lightning_keeps_the_sampler_and_sets_its_epoch(job, late, folder):
    data, late = late

    def rank(join):
        # Before there is a group, as in a script that leaves the launch to Lightning.
        sampler = Sampler(data, deadline=SHORT, max_replace="5%")
        loader = DataLoader(data, 4, sampler=sampler, num_workers=1)
        join()
        model = Model()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            plugins=[LightningEnvironment()],
            max_epochs=2,
            barebones=True,
            default_root_dir=folder,
        )
        trainer.fit(model, loader)
        assert trainer.train_dataloader.sampler is sampler
        return model.seen

    check_epochs(job(rank), late)


def test_accelerate_does_not_shard_a_prepared_loader_again(job, late):
    data, late = late

    def rank(join):
        join()
        accelerator = accelerate.Accelerator(cpu=True)
        assert accelerator.num_processes == 2
        sampler = Sampler(data, deadline=SHORT, max_replace="5%")
        loader = DataLoader(data, 4, sampler=sampler, num_workers=1)
        loader = tailcut.torch.prepare(accelerator, loader)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        assert len(loader) == COUNT // 8
        seen = [[], []]
        sampler.set_epoch(3)
        for epoch in seen:
            for batch in loader:
                accelerator.backward(model(batch.float()[:, None]).mean())
                assert len(accelerator.gather_for_metrics(batch)) == 8
                epoch += batch.tolist()
        assert sampler.epoch == 4
        return seen

    check_epochs(job(rank), late)


def test_accelerates_own_prepare_is_refused_with_the_way_out(job, store):
    data = with_late(store.objects(COUNT), [])

    def rank(join):
        join()
        accelerator = accelerate.Accelerator(cpu=True)
        with pytest.raises(TypeError, match=r"use accelerator\.prepare"):
            tailcut.torch.prepare(accelerator, DataLoader(data))
        with pytest.raises(RuntimeError) as raised:
            list(accelerator.prepare(DataLoader(data, 4, sampler=Sampler(data))))
        return str(raised.value)

    assert all("tailcut.torch.prepare" in message for message in job(rank))
