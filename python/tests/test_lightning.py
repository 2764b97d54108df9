"""Lightning's Trainer and Fabric, with nothing added to the script."""

import json
from itertools import islice

import lightning
import pytest
import torch
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from loading import SHORT, planned, release_and_cache, with_late
from ranks import BATCH, COUNT, flat, in_step, is_whole, late_on_every_rank, numbers
from tailcut.torch import Sampler, _agreement
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

LOADERS = [(DataLoader, 0), (DataLoader, 1), (StatefulDataLoader, 0), (StatefulDataLoader, 1)]


class Stop(Exception):
    pass


class Model(lightning.LightningModule):
    def __init__(self, stop_at=None, on_step=False):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen, self.validated, self.stop_at, self.on_step = [], [], stop_at, on_step

    def configure_model(self):
        pass

    def training_step(self, batch):
        if self.global_step == self.stop_at:
            raise Stop
        self.seen += batch.tolist()
        return self.layer(batch.float()[:, None]).mean() * 0

    def validation_step(self, batch):
        self.validated += batch.tolist()
        self.log("mean", batch.float().mean(), on_step=self.on_step, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trainer(devices=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"strategy": "ddp" if devices > 1 else "auto", "num_sanity_val_steps": 0}
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        plugins=[LightningEnvironment()],
        enable_checkpointing="callbacks" in options,
        **{**quiet, **defaults, **options},
    )


def launched_fabric(**options):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[LightningEnvironment()], **options)
    fabric.launch()
    return fabric


def loader_of(data, kind=DataLoader, workers=0, size=BATCH, **options):
    return kind(data, size, sampler=Sampler(data, deadline=SHORT, **options), num_workers=workers)


def test_the_trainer_resumes_on_two_ranks_in_mid_epoch(store, job, folder):
    objects = store.objects(COUNT)
    data, late = late_on_every_rank(objects)

    def save(join):
        join()
        served = []
        for case, how in enumerate(LOADERS):
            model, saver = (
                Model(stop_at=4),
                ModelCheckpoint(folder, f"{case}", every_n_train_steps=3),
            )
            with pytest.raises(Stop):
                trainer(2, max_epochs=2, callbacks=[saver]).fit(model, loader_of(data, *how))
            served.append(model.seen[: 3 * BATCH])
        return served

    def resume(join):
        join()
        models = [Model() for _ in LOADERS]
        for case, how in enumerate(LOADERS):
            path = folder / f"{case}.ckpt"
            trainer(2, max_epochs=2).fit(models[case], loader_of(data, *how), ckpt_path=path)
        return [model.seen for model in models]

    before = job(save)
    assert not set(late) & {index for rank in before for case in rank for index in case}
    release_and_cache(objects, data)
    after, rest = job(resume), COUNT // 2 - 3 * BATCH
    for case in range(len(LOADERS)):
        assert is_whole(*(it[case] for it in before), *(it[case][:rest] for it in after))
        for rank in (0, 1):
            assert after[rank][case][rest:] == planned(objects, 1, num_replicas=2, rank=rank)


def test_the_trainer_resumes_a_sampler_inside_a_batch_sampler(store, job, folder):
    objects = store.objects(COUNT)
    data, late = late_on_every_rank(objects)

    def fit(model, path=None, **options):
        batches = BatchSampler(Sampler(data, deadline=SHORT), BATCH, False)
        loader = DataLoader(data, batch_sampler=batches, num_workers=1)
        job_of_two = trainer(2, max_epochs=1, use_distributed_sampler=False, **options)
        job_of_two.fit(model, loader, ckpt_path=path)
        return model.seen

    def save(join):
        join()
        model, saver = Model(stop_at=4), ModelCheckpoint(folder, "saved", every_n_train_steps=3)
        with pytest.raises(Stop):
            fit(model, callbacks=[saver])
        return model.seen[: 3 * BATCH]

    def resume(join):
        join()
        return fit(Model(), folder / "saved.ckpt")

    before = job(save)
    assert not set(late) & {index for rank in before for index in rank}
    objects.release()
    assert is_whole(*before, *job(resume))


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("validates", [False, True])
def test_the_trainer_resumes_in_the_saved_epoch_wherever_it_saved(store, folder, how, validates):
    objects = store.objects(10)
    with_late(objects, [])
    data = numbers(objects)
    whole = [index for epoch in range(5) for index in planned(objects, epoch)]

    def fit(path=None, **options):
        model, held_out = Model(), loader_of(data, shuffle=False) if validates else None
        trainer(**options).fit(model, loader_of(data, *how), held_out, ckpt_path=path)
        return model.seen

    steps = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    ends = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=not validates)
    assert fit(max_epochs=4, callbacks=[steps, ends]) == whole[:40]
    for name, seen in [("step=10", 34), ("step=9", 30), ("epoch=2", 30)]:
        assert fit(folder / f"{name}.ckpt", max_epochs=5) == whole[seen:], name
    reloading = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 1}
    assert fit(folder / "step=9.ckpt", **reloading) == whole[30:]
    assert fit(folder / "step=10.ckpt", max_steps=15, max_epochs=-1) == whole[34:]
    # With max_steps and no validation, Lightning enters the ended epoch again and counts it twice.
    expected = whole[30:40] if validates else whole[40:]
    assert fit(folder / "epoch=2.ckpt", max_steps=12, max_epochs=-1) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_save_after_a_failed_step_or_the_last_one_is_exact(store, folder, workers):
    objects = store.objects(20)
    with_late(objects, [])
    data = numbers(objects)
    failing, stopping = trainer(max_epochs=1), trainer(max_steps=2)
    saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(folder, "failed")
    failing.callbacks.append(saver)
    with pytest.raises(Stop):
        failing.fit(Model(stop_at=2), loader_of(data, workers=workers))
    stopping.fit(Model(), loader_of(data, workers=workers))
    stopping.save_checkpoint(folder / "stopped.ckpt")
    for name in ("failed", "stopped"):
        model, path = Model(), folder / f"{name}.ckpt"
        trainer(max_steps=5).fit(model, loader_of(data, workers=workers), ckpt_path=path)
        assert model.seen == planned(objects)[8:], name


@pytest.mark.parametrize("how", [LOADERS[0], LOADERS[3]])
def test_an_epoch_that_max_steps_stopped_is_finished_by_the_resume(store, folder, how):
    objects = store.objects(20)
    with_late(objects, [])
    data, model, saver = numbers(objects), Model(), ModelCheckpoint(folder, "stopped")
    trainer(max_steps=2, callbacks=[saver]).fit(model, loader_of(data, *how))
    whole = planned(objects) + planned(objects, 1)
    for limit in ({"max_epochs": 2}, {"max_steps": 10}):
        resumed = Model()
        trainer(**limit).fit(resumed, loader_of(data, *how), ckpt_path=folder / "stopped.ckpt")
        assert model.seen + resumed.seen == whole


@pytest.mark.parametrize("how", [LOADERS[0], LOADERS[3]])
def test_a_random_order_and_the_allowance_go_on_after_an_epochs_end(store, folder, how):
    objects = store.objects(10)
    with_late(objects, [])

    def fit(path=None, **options):
        order = RandomSampler(range(10), generator=torch.Generator().manual_seed(7))
        model, loader = Model(), loader_of(numbers(objects), *how, order=order)
        trainer(max_epochs=2, **options).fit(model, loader, ckpt_path=path)
        return model.seen[-10:], json.loads(loader.sampler.state_dict()["loader"])["planned"]

    ends = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    steps = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = fit(callbacks=[ends, steps])
    assert fit(folder / "epoch=0.ckpt") == fit(folder / "step=3.ckpt") == whole


def test_a_checkpoint_that_cannot_be_resumed_exactly_is_refused(store, folder):
    objects = store.objects(20)
    with_late(objects, [])
    data, saver = numbers(objects), ModelCheckpoint(folder, "new", every_n_train_steps=3)
    trainer(max_epochs=1, callbacks=[saver]).fit(Model(), loader_of(data))
    checkpoint = torch.load(folder / "new.ckpt")
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, folder / "old.ckpt")

    def resumed(name, **options):
        model = Model()
        trainer(max_epochs=1).fit(model, loader_of(data, **options), ckpt_path=folder / name)
        return model.seen

    for workers in (0, 1):
        with pytest.raises(ValueError, match="batch size"):
            resumed("new.ckpt", size=5, workers=workers)
    with pytest.raises(ValueError, match='on_late="wait"'):
        resumed("old.ckpt")
    assert resumed("old.ckpt", on_late="wait") == planned(objects)[12:]


def test_uneven_evaluation_works_unless_each_step_is_synced(store, job):
    objects = store.objects(25)
    with_late(objects, [])
    data = numbers(objects)

    def rank(join):
        join()
        model, synced = Model(), Model(on_step=True)
        trainer(2).validate(model, loader_of(data, shuffle=False, eval=True), verbose=False)
        trainer(2).validate(synced, loader_of(data, shuffle=False), verbose=False)
        with pytest.raises(RuntimeError, match="on_step=False"):
            trainer(2).validate(synced, loader_of(data, shuffle=False, eval=True))
        synced.validation_step = lambda batch: synced.all_gather(batch.sum())
        with pytest.raises(RuntimeError, match="gather once"):
            trainer(2).validate(synced, loader_of(data, shuffle=False, eval=True))
        return model.validated

    assert is_whole(*job(rank), count=25)


def test_ranks_that_hold_parts_of_one_model_get_the_same_batches(store, job):
    objects = store.objects(40)
    _, late = late_on_every_rank(objects)
    objects.set(held=[], slow=late, slow_seconds=1)
    data, sizes = numbers(objects), {"data_parallel_size": 2, "tensor_parallel_size": 2}

    def under_the_trainer(join):
        loader, model = loader_of(data), Model()
        join()
        trainer(4, max_epochs=1, strategy=ModelParallelStrategy(**sizes)).fit(model, loader)
        return model.seen

    def under_fabric(join):
        join()
        strategy = FabricModelParallel(lambda model, _: model, **sizes)
        fabric = launched_fabric(devices=4, strategy=strategy)
        served = flat(fabric.setup_dataloaders(loader_of(data)))
        rank = torch.distributed.get_rank()
        in_step(fabric.setup_dataloaders(loader_of(data, order=range(rank // 2, 20))))
        _agreement._TIMEOUT = 0
        with pytest.raises(ValueError, match="parts of one model"):
            in_step(fabric.setup_dataloaders(loader_of(data, order=range(rank, 20))))
        return served

    shares = [planned(objects, num_replicas=2, rank=rank // 2) for rank in range(4)]
    assert job(under_the_trainer, 4) == job(under_fabric, 4) == shares


def fabric_with(data, how, devices=1):
    fabric, loader = launched_fabric(devices=devices), loader_of(data, *how)
    state = {"data": loader.sampler if how[0] is DataLoader else loader}
    return fabric, fabric.setup_dataloaders(loader), state


def test_fabric_resumes_on_two_ranks_in_the_saved_epoch(store, job, folder):
    objects = store.objects(COUNT)
    data, late = late_on_every_rank(objects, epoch=3)

    def save(join):
        join()
        served = []
        for case, how in enumerate(LOADERS):
            fabric, loader, state = fabric_with(data, how, 2)
            loader.sampler.set_epoch(3)
            served.append(flat(islice(loader, 3)))
            fabric.save(folder / f"{case}.ckpt", state)
        return served

    def resume(join):
        rank, served = join(), []
        for case, how in enumerate(LOADERS):
            fabric, loader, state = fabric_with(data, how, 2)
            fabric.load(folder / f"{case}.ckpt", state)
            next(iter(loader))
            served.append(flat(loader))
            assert flat(loader) == planned(objects, 4, num_replicas=2, rank=rank)
        return served

    before = job(save)
    assert not set(late) & {index for rank in before for case in rank for index in case}
    release_and_cache(objects, data)
    assert all(is_whole(*parts) for parts in zip(*before, *job(resume), strict=True))


@pytest.mark.parametrize("how", LOADERS)
def test_fabric_goes_on_with_the_next_epoch_after_a_save_between_two(store, folder, how):
    objects = store.objects(10)
    with_late(objects, [])
    fabric, loader, state = fabric_with(numbers(objects), how)
    assert [flat(loader), flat(loader)] == [planned(objects, 0), planned(objects, 1)]
    fabric.save(folder / "saved.ckpt", state)
    fabric, loader, state = fabric_with(numbers(objects), how)
    fabric.load(folder / "saved.ckpt", state)
    assert [flat(loader), flat(loader)] == [planned(objects, 2), planned(objects, 3)]
