"""Lightning's checkpoints in a store, and its steps in a ledger."""

import lightning
import pytest
import tailcut
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import command_json
from ranks import BATCH, COUNT, is_whole, numbers
from tailcut.torch import CheckpointIO
from test_lightning import Model, Stop, loader_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

STEPS = COUNT // BATCH


class Scored(Model):
    def on_train_batch_end(self, *_):
        self.log("score", float(abs(self.global_step - 20)))


def trainer(url, node, **saving):
    return lightning.Trainer(
        max_epochs=1,
        default_root_dir=node,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=ModelCheckpoint(every_n_train_steps=10, **saving),
        plugins=CheckpointIO(url, cache_dir=f"{node}/cache"),
    )


def names(url):
    with tailcut.Checkpoints(url) as checkpoints:
        return sorted(it.name.removeprefix("epoch=0-") for it in checkpoints.list())


@pytest.mark.parametrize(
    ("saving", "kept"),
    [
        ({}, ["step=40.ckpt"]),
        ({"save_last": "link"}, ["last.ckpt", "step=40.ckpt"]),
        ({"save_last": True, "monitor": "score"}, ["last.ckpt", "step=20.ckpt"]),
    ],
)
def test_last_resumes_on_a_new_node_and_keeps_what_one_run_would(store, proxy, saving, kept):
    data = tailcut.Dataset(
        store.objects(COUNT).url,
        transform=lambda sample: sample["__index__"],
        storage_options={"AWS_ENDPOINT_URL": store.endpoint},
    )
    killed, resumed, old = Scored(stop_at=13), Scored(), trainer(proxy.url, "old", **saving)
    with pytest.raises(Stop):
        old.fit(killed, loader_of(data), ckpt_path="last")
    new = trainer(proxy.url, "new", **saving)
    new.fit(resumed, loader_of(data), ckpt_path="last")
    assert is_whole(killed.seen[: 10 * BATCH], resumed.seen)
    assert names(proxy.url) == kept

    new.validate(dataloaders=loader_of(data, shuffle=False), ckpt_path="best", verbose=False)
    saved = torch.load(new.strategy.checkpoint_io.fetch(new.checkpoint_callback.best_model_path))
    assert f"step={saved['global_step']}.ckpt" == kept[-1]


@pytest.mark.parametrize("is_local", [False, True])
def test_only_dirpath_stands_for_the_store(proxy, folder, is_local):
    url, data = str(folder / "store") if is_local else proxy.url, torch.arange(COUNT)
    loader = torch.utils.data.DataLoader(data, BATCH)
    first = trainer(url, "node", monitor="score", filename="best/{step}")
    first.fit(Scored(), loader)
    first.save_checkpoint("export/step=20.ckpt")
    assert names(url) == ["best-step=20.ckpt"]
    load = first.strategy.load_checkpoint
    assert load("export/step=20.ckpt")["global_step"] == STEPS
    assert load("best-step=20.ckpt")["global_step"] == 20
    with pytest.raises(FileNotFoundError):
        load("mistyped/best-step=20.ckpt")

    other = trainer(f"{url}-other", "node")
    other.fit(resumed := Model(), loader, ckpt_path=f"{url}/best-step=20.ckpt")
    assert (len(resumed.seen), names(f"{url}-other")) == (20 * BATCH, ["step=40.ckpt"])


def test_fabric_saves_and_loads_through_the_plugin(proxy):
    for node, weight in (("old", 7), ("new", 0)):
        plugin = CheckpointIO(proxy.url, cache_dir=node)
        fabric, state = lightning.Fabric(plugins=plugin), {"weight": weight}
        (fabric.save if weight else fabric.load)(f"{proxy.url}/state.ckpt", state)
        plugin.checkpoints.wait()
        assert state == {"weight": 7}


def test_its_steps_are_timed_with_nothing_but_a_ledger(store):
    loader = loader_of(numbers(store.objects(COUNT)), workers=1, ledger="ledger")
    trainer("run", "node").fit(Model(), loader)
    assert command_json("report", "ledger")["steps"] == STEPS
