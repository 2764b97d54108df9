"""Accelerate's checkpoints, skips, meshes and metrics."""

from itertools import islice

import pytest
import tailcut.torch
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from loading import SHORT, planned, release_and_cache, with_late
from ranks import BATCH, COUNT, flat, is_whole, late_on_every_rank, numbers
from tailcut.torch import Sampler, _state
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, RandomSampler

# Whether the loader is stateful, and its workers.
CASES = [(False, 0), (False, 1), (True, 0), (True, 1)]


@pytest.fixture(autouse=True)
def fresh_state():
    """Accelerate keeps its state in the process, and later tests fork from this one."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepared(data, stateful=False, workers=0, size=BATCH, **options):
    GradientState._reset_state()
    configuration = DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    sampler = Sampler(data, deadline=SHORT, **options)
    loader = DataLoader(data, size, sampler=sampler, num_workers=workers)
    return accelerator, sampler, tailcut.torch.prepare(accelerator, loader)


def test_load_state_resumes_two_ranks_after_swaps(store, job, folder):
    objects = store.objects(COUNT)
    data, late = late_on_every_rank(objects, epoch=3)

    def made(stateful, workers):
        return prepared(data, stateful, workers, on_late=None if stateful else "replace")

    def save(join):
        join()
        served = []
        for case, how in enumerate(CASES):
            accelerator, sampler, loader = made(*how)
            sampler.set_epoch(3)
            served.append(flat(islice(loader, 3)))
            accelerator.save_state(folder / f"{case}")
        accelerator, sampler, loader = made(False, 1)
        accelerator.register_for_checkpointing(sampler)
        loader.set_epoch(3)
        served.append(flat(islice(loader, 3)))
        accelerator.save_state(folder / "registered")
        return served

    def resume(join):
        rank, served = join(), []
        for case, how in enumerate(CASES):
            accelerator, _, loader = made(*how)
            accelerator.load_state(folder / f"{case}")
            served.append(flat(loader if how[0] else accelerator.skip_first_batches(loader, 3)))
            assert flat(loader) == planned(objects, 4, num_replicas=2, rank=rank)
        accelerator, sampler, loader = made(False, 1)
        accelerator.register_for_checkpointing(sampler)
        accelerator.load_state(folder / "registered")
        return [*served, flat(loader)]

    before = job(save)
    assert not set(late) & {index for rank in before for case in rank for index in case}
    release_and_cache(objects, data)
    assert [is_whole(*parts) for parts in zip(*before, *job(resume), strict=True)] == [True] * 5
    for case, (stateful, workers) in enumerate(CASES):
        accelerator, _, loader = prepared(data, stateful, workers)
        accelerator.load_state(folder / f"{case}")
        next(iter(loader))
        alone = flat(loader if stateful else accelerator.skip_first_batches(loader, 3))
        assert is_whole(*(rank[case] for rank in before), alone)


@pytest.mark.parametrize("stateful", [False, True])
def test_resumes_with_other_batch_sizes_go_by_the_state(store, folder, stateful):
    objects = store.objects(60)
    with_late(objects, [])
    served = []
    for steps, size in [(0, 4), (2, 8), (4, 8), (6, 20)]:
        accelerator, _, loader = prepared(numbers(objects), stateful, size=size)
        if steps:
            accelerator.load_state(folder / "saved")
            accelerator.save_state(folder / "saved")
            accelerator.load_state(folder / "saved")
        loader = loader if stateful else accelerator.skip_first_batches(loader, steps)
        served += flat(islice(loader, 2))
        accelerator.save_state(folder / "saved")
    assert served == planned(objects)


def test_a_skip_of_fewer_batches_than_were_handed_over_goes_by_the_count(store, folder):
    objects = store.objects(20)
    with_late(objects, [])
    accelerator, _, loader = prepared(numbers(objects))
    flat(islice(loader, 3))
    accelerator.save_state(folder / "saved")
    accelerator.load_state(folder / "saved")
    assert flat(accelerator.skip_first_batches(loader, 2)) == planned(objects)[8:]


def test_a_skip_after_a_checkpoint_of_an_earlier_release_takes_on_late_wait(store, folder):
    objects = store.objects(20)
    with_late(objects, [])
    Accelerator(cpu=True).save_state(folder / "old")

    def resumed(**options):
        accelerator, _, loader = prepared(numbers(objects), **options)
        accelerator.load_state(folder / "old")
        return flat(accelerator.skip_first_batches(loader, 3))

    with pytest.raises(ValueError, match='on_late="wait"'):
        resumed()
    assert resumed(on_late="wait") == planned(objects)[12:]


@pytest.mark.parametrize("inside_the_loop", [False, True])
@pytest.mark.parametrize("start", [None, 1, 2])
def test_a_random_order_goes_on_after_an_epochs_end(store, folder, inside_the_loop, start):
    data = numbers(store.objects(10))

    def order():
        return RandomSampler(range(10), generator=torch.Generator().manual_seed(7))

    accelerator, _, loader = prepared(data, order=order())
    flat(loader)
    batches = iter(loader)
    flat(islice(batches, 3 if inside_the_loop else 4))
    accelerator.save_state(folder / "saved")
    flat(batches)
    third = flat(loader)
    accelerator, sampler, loader = prepared(data, order=order())
    accelerator.load_state(folder / "saved")
    assert sampler.epoch == 2
    if start is not None:
        loader.set_epoch(start)
    served = flat(accelerator.skip_first_batches(loader, 3)) or flat(loader)
    assert (served, sampler.epoch) == (third, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_skipping_with_no_state_is_exact_by_default_and_reads_nothing_skipped(store, workers):
    objects = store.objects(40)
    plan = planned(objects, 2)
    data, late = late_on_every_rank(objects, epoch=2, size=1)
    accelerator, sampler, loader = prepared(data, workers=workers)
    skipping = accelerator.skip_first_batches(loader, 3)
    sampler.set_epoch(2)
    assert flat(skipping) == plan[12:]
    objects.set(held=[], slow=late, slow_seconds=0.5)
    sampler.set_epoch(2)
    assert flat(loader) == plan


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loaders_own_state_resumes_again_and_again_after_swaps(store, workers):
    objects = store.objects(COUNT)
    data, late = late_on_every_rank(objects, size=1)
    served, state = [], None
    for steps in (2, 0, 3, None):
        _, _, loader = prepared(data, True, workers)
        if state is not None:
            loader.load_state_dict(state)
        if steps is None:
            assert not set(late) & set(served)
            objects.release()
        served += flat(islice(loader, steps))
        state = loader.state_dict()
    assert is_whole(served)


def test_skipping_is_refused_where_swaps_were_not_saved(store):
    data = numbers(store.objects(20))
    accelerator, _, loader = prepared(data, on_late="swap")
    with pytest.raises(ValueError, match="save_state"):
        list(accelerator.skip_first_batches(loader, 3))


@pytest.mark.parametrize("how", CASES)
@pytest.mark.parametrize("inside_the_loop", [False, True])
def test_a_save_at_an_epochs_end_goes_on_with_the_next(store, folder, how, inside_the_loop):
    objects = store.objects(10)
    with_late(objects, [])
    accelerator, _, loader = prepared(numbers(objects), *how)
    assert flat(loader) == planned(objects, 0)
    batches = iter(loader)
    assert flat(islice(batches, 3 if inside_the_loop else 4)) == planned(objects, 1)
    accelerator.save_state(folder / "first")
    accelerator, _, loader = prepared(numbers(objects), *how)
    accelerator.load_state(folder / "first")
    accelerator.save_state(folder / "again")
    for name in ("first", "again"):
        accelerator, _, loader = prepared(numbers(objects), *how)
        accelerator.load_state(folder / name)
        assert [flat(loader), flat(loader)] == [planned(objects, 2), planned(objects, 3)]


def test_the_main_process_may_save_alone(store, job, folder):
    objects = store.objects(40)
    with_late(objects, [])
    data = numbers(objects)

    def rank(join):
        rank, (accelerator, sampler, loader) = join(), prepared(data)
        sampler.set_epoch(2)
        served = flat(islice(loader, 2))
        if rank == 0:
            accelerator.save_state(folder / "alone")
        torch.distributed.barrier()
        accelerator, _, loader = prepared(data)
        accelerator.load_state(folder / "alone")
        served += flat(accelerator.skip_first_batches(loader, 2))
        assert served == planned(objects, 2, num_replicas=2, rank=rank)

    job(rank)


def test_a_save_of_swaps_on_the_main_process_alone_ends_and_is_refused_later(
    store, job, folder, monkeypatch, caplog
):
    data = numbers(store.objects(40))
    monkeypatch.setattr(_state, "_TIMEOUT", 0.2)

    def rank(join):
        rank, (accelerator, sampler, loader) = join(), prepared(data, on_late="swap")
        accelerator.register_for_checkpointing(sampler)
        flat(islice(loader, 2))
        if rank == 0:
            accelerator.save_state(folder / "alone")
            assert "rank 1 did not save" in caplog.text
        torch.distributed.barrier()
        if rank == 1:
            with pytest.raises(ValueError, match="each rank's state"):
                accelerator.load_state(folder / "alone")

    job(rank)


def test_tensor_parallel_peers_get_the_same_batches(store, job):
    objects = store.objects(40)
    data, late = late_on_every_rank(objects)
    objects.set(held=[], slow=late, slow_seconds=1)

    def rank(join):
        join()
        # As a ParallelismConfig would, which Accelerate allows only on accelerators.
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "tp"))
        Accelerator(cpu=True).state.device_mesh = mesh
        return flat(prepared(data, stateful=True)[2])

    assert job(rank, 4) == [planned(objects, num_replicas=2, rank=rank // 2) for rank in range(4)]


def test_gather_for_metrics_finds_the_padding_before_a_late_sample(store, job):
    objects = store.objects(25)
    late = planned(objects, num_replicas=2, rank=1)[-2:-1]
    with_late(objects, late)
    objects.set(held=[], slow=late, slow_seconds=0.5)
    data = numbers(objects)

    def rank(join):
        join()
        accelerator, _, loader = prepared(data, stateful=True)
        return flat(accelerator.gather_for_metrics(batch) for batch in loader)

    assert all(is_whole(gathered, count=25) for gathered in job(rank))


def test_gather_for_metrics_counts_each_sample_once(store, job):
    data = numbers(store.objects(25))

    def rank(join):
        join()
        accelerator, _, loader = prepared(data, shuffle=False)
        tensors = flat(accelerator.gather_for_metrics(batch) for batch in loader)
        lists = [accelerator.gather_for_metrics(batch.tolist()) for batch in loader]
        accelerator, _, loader = prepared(data, shuffle=False, eval=True)
        with pytest.raises(RuntimeError, match="leave out eval=True"):
            [accelerator.gather_for_metrics(batch) for batch in loader]
        return is_whole(tensors, count=25) and is_whole(*lists, count=25)

    assert job(rank, 3) == [True] * 3
