"""A run goes on with no sample skipped or repeated."""

import json
import signal
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import tailcut
import torch
from loading import SHORT, indices, loader_of, planned, with_late
from tailcut.torch import Sampler
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

# Ten batches, of which the last is short.
COUNT, STEPS = 38, 10


def saved(state):
    return json.loads(json.dumps(state))


def stateful(data, workers, state=None, persistent=False, **options):
    sampler = Sampler(data, **options)
    loader = loader_of(data, sampler, 4, workers, StatefulDataLoader, persistent_workers=persistent)
    if state is not None:
        loader.load_state_dict(state)
    return sampler, loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [0, 1, 7, STEPS - 1, STEPS])
def test_a_stateful_loader_resumes_at_any_step(store, workers, steps):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    sampler, loader = stateful(data, workers)
    sampler.set_epoch(2)
    served = indices(islice(loader, steps))
    sampler, loader = stateful(data, workers, loader.state_dict())
    for epoch in (2, 3):
        sampler.set_epoch(epoch)
        served += indices(loader)
    assert served == planned(objects, 2) + planned(objects, 3)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("loop_ended", [False, True])
def test_a_stateful_loader_saved_at_an_epochs_end_serves_all_of_the_next(
    store, workers, persistent, loop_ended
):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    _, loader = stateful(data, workers, persistent=persistent)
    assert indices(loader if loop_ended else islice(loader, STEPS)) == planned(objects, 0)
    sampler, loader = stateful(data, workers, loader.state_dict(), persistent)
    sampler.set_epoch(1)
    assert indices(loader) == planned(objects, 1)
    # The allowance follows this count, and the loader may have begun the epoch twice.
    assert json.loads(sampler.state_dict()["loader"])["planned"] == 2 * COUNT


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_again_and_again_while_samples_are_late(store, workers):
    objects = store.objects(80)
    plan = planned(objects)
    late = [plan[0], plan[13]]
    data, served, state = with_late(objects, late), [], None
    for steps in (2, 0, 3, 1):
        _, loader = stateful(data, workers, state, deadline=SHORT)
        served += indices(islice(loader, steps))
        state = loader.state_dict()
    assert served == [index for index in plan if index not in late][:24]
    objects.release()
    served += indices(stateful(data, workers, state, deadline=SHORT)[1])
    assert sorted(served) == list(range(80))


@pytest.mark.parametrize("steps", [0, 3, STEPS - 1, STEPS])
def test_consumed_leaves_out_what_a_stock_loader_drew_ahead(store, steps):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    sampler = Sampler(data)
    sampler.set_epoch(5)
    batches = iter(loader_of(data, sampler, workers=2))
    served = indices(islice(batches, steps))
    state = saved(sampler.state_dict(consumed=4 * steps))
    sampler = Sampler(data)
    sampler.load_state_dict(state)
    assert sampler.epoch == 5
    for epoch in (5, 6):
        sampler.set_epoch(epoch)
        served += indices(loader_of(data, sampler, workers=2))
    assert served == planned(objects, 5) + planned(objects, 6)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"drop_last": True}])
@pytest.mark.parametrize("steps", [0, 3, STEPS - 1, None])
def test_a_state_leaves_out_what_a_stock_loader_drew_ahead(store, steps, options):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    sampler = Sampler(data)
    loader = loader_of(data, sampler, workers=2, **options)
    list(loader)
    sampler.set_epoch(1)
    served = indices(islice(iter(loader), steps))
    state, sampler = saved(sampler.state_dict()), Sampler(data)
    sampler.load_state_dict(state)
    served += indices(loader_of(data, sampler, drop_last="drop_last" in options))
    assert served == planned(objects, 1)[: 36 if "drop_last" in options else COUNT]


def interrupted_at(index):
    def transform(sample):
        if sample["__index__"] == index:
            raise KeyboardInterrupt
        return sample

    return transform


def until_interrupted(batches):
    served = []
    with pytest.raises(KeyboardInterrupt):
        for batch in batches:
            served += indices([batch])
    return served


@pytest.mark.parametrize("steps", [0, 3, STEPS - 1])
def test_a_batch_whose_reading_was_interrupted_is_served_after_a_resume(store, steps):
    objects = store.objects(COUNT)
    plan, data = planned(objects), with_late(objects, [])
    sampler, data.transform = Sampler(data), interrupted_at(plan[4 * steps + 1])
    served = until_interrupted(loader_of(data, sampler))
    state, sampler, data.transform = saved(sampler.state_dict()), Sampler(data), None
    sampler.load_state_dict(state)
    assert len(served) == 4 * steps
    assert served + indices(loader_of(data, sampler)) == plan


def test_an_interrupted_short_batch_that_was_all_of_its_pass_is_served_too(store):
    objects = store.objects(COUNT)
    plan, data = planned(objects), with_late(objects, [])
    served, state, data.transform = [], Sampler(data).state_dict(), interrupted_at(plan[-1])
    for _ in range(2):
        (sampler := Sampler(data)).load_state_dict(state)
        served += until_interrupted(loader_of(data, sampler))
        state = saved(sampler.state_dict())
    sampler, data.transform = Sampler(data), None
    sampler.load_state_dict(state)
    assert served + indices(loader_of(data, sampler)) == plan


@pytest.mark.parametrize("steps", [0, 3, STEPS - 1])
def test_a_stateful_loader_serves_such_a_batch_too(store, steps):
    objects = store.objects(COUNT)
    plan, data = planned(objects), with_late(objects, [])
    (_, loader), data.transform = stateful(data, 0), interrupted_at(plan[4 * steps + 1])
    served = until_interrupted(loader)
    state, data.transform = loader.state_dict(), None
    assert served + indices(stateful(data, 0, state)[1]) == plan


@pytest.mark.parametrize("steps", [0, 3, STEPS - 1])
def test_a_stateful_loader_that_resumes_by_its_count_serves_such_a_batch_too(store, steps):
    objects = store.objects(COUNT)
    plan, data = planned(objects), with_late(objects, [])

    def made(state):
        batches = BatchSampler(Sampler(data), 4, drop_last=False)
        loader = StatefulDataLoader(data, batch_sampler=batches, collate_fn=list)
        loader.load_state_dict(state)
        return loader

    served, state, data.transform = [], {}, interrupted_at(plan[4 * steps + 1])
    for _ in range(2):
        served += until_interrupted(loader := made(state))
        state = loader.state_dict()
    data.transform = None
    assert served + indices(made(state)) == plan


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("first_bad", [0, 1])
def test_a_loop_that_went_on_past_a_failed_batch_repeats_none(store, workers, first_bad):
    objects = store.objects(COUNT)
    plan, data = planned(objects), with_late(objects, [])
    sampler, bad = Sampler(data), (plan[4 * first_bad], plan[16])
    data.transform = lambda sample: 1 / 0 if sample["__index__"] in bad else sample
    batches = iter(loader_of(data, sampler, workers=workers))
    for _ in range(5):
        with suppress(ZeroDivisionError):
            next(batches)
    state, sampler, data.transform = saved(sampler.state_dict()), Sampler(data), None
    sampler.load_state_dict(state)
    assert indices(loader_of(data, sampler)) == plan[16:]


def test_a_stream_with_no_transform_serves_an_interrupted_batch_again(folder):
    (folder / "tokens.bin").write_bytes(bytes(4096))
    data = tailcut.Dataset(folder / "tokens.bin", dtype="uint16", sequence_length=8)
    loader = tailcut.Loader(data, 4, collate="numpy")
    batches = loader.stream()
    next(batches)

    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "next":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        batches.send(None)
    sys.setprofile(None)
    assert loader.state_dict()["consumed"] == 4


@pytest.mark.parametrize("steps", [0, 3, STEPS - 1])
@pytest.mark.parametrize("where", ["transform", "collate"])
def test_our_own_loader_serves_such_a_batch_too(store, steps, where):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    plan = indices(tailcut.Loader(data, 4).epoch(0))
    fail = interrupted_at(plan[4 * steps + 1])
    data.transform = fail if where == "transform" else None
    loader = tailcut.Loader(data, 4, collate=lambda batch: list(map(fail, batch)))
    served = until_interrupted(loader.epoch(0))
    state, data.transform = saved(loader.state_dict()), None
    loader = tailcut.Loader(data, 4)
    loader.load_state_dict(state)
    assert len(served) == 4 * steps
    assert served + indices(loader.epoch(0)) == plan


def test_a_batch_whose_drawing_was_interrupted_is_served_after_a_resume(store, start):
    objects = store.objects(COUNT)
    plan = planned(objects)

    def interrupted():
        data = with_late(objects, [plan[10]])
        sampler = Sampler(data, deadline="1h")
        batches = iter(loader_of(data, sampler))
        served = indices(islice(batches, 2))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        return served + until_interrupted(batches), sampler.state_dict()

    served, state = start(interrupted).result()
    objects.release()
    data = with_late(objects, [])
    sampler = Sampler(data)
    sampler.load_state_dict(state)
    assert served + indices(loader_of(data, sampler)) == plan


class Growing:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        drawn = iter(self.sampler)
        return (batch for size in range(1, COUNT) if (batch := list(islice(drawn, size))))


class Bucketing(Growing):
    def __iter__(self):
        drawn = iter(self.sampler)
        while pool := sorted(islice(drawn, 16)):
            yield from BatchSampler(pool, 4, False)


class Eager(Growing):
    def __iter__(self):
        return iter(BatchSampler(list(self.sampler), 4, False))


@pytest.mark.parametrize(("kind", "workers"), [(Bucketing, 0), (Eager, 0), (Eager, 1)])
def test_a_batch_sampler_that_keeps_samples_back_has_no_state_in_mid_epoch(
    store, caplog, kind, workers
):
    data = with_late(store.objects(COUNT), [])

    def made(state):
        sampler = Sampler(data)
        sampler.load_state_dict(state)
        loader = DataLoader(data, batch_sampler=kind(sampler), num_workers=workers, collate_fn=list)
        return sampler, iter(loader)

    sampler = Sampler(data)
    served = list(islice(sampler, 4))
    sampler, batches = made(sampler.state_dict())
    served += indices(islice(batches, 3))
    with pytest.raises(ValueError, match="between epochs"):
        sampler.state_dict()
    assert sorted(served + indices(batches)) == list(range(COUNT))
    assert indices(made(sampler.state_dict())[1]) == []
    assert "set_epoch" not in caplog.text


def test_a_batch_sampler_that_keeps_nothing_back_resumes(store):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    sampler, resumed = Sampler(data), Sampler(data)
    served = indices(islice(DataLoader(data, batch_sampler=Growing(sampler), collate_fn=list), 3))
    resumed.load_state_dict(sampler.state_dict())
    assert served + list(resumed) == planned(objects)


def test_an_unordered_stateful_loader_resumes_only_between_epochs(store):
    objects = store.objects(COUNT)
    data = with_late(objects, [])

    def made(state):
        loader = loader_of(data, Sampler(data), 4, 1, StatefulDataLoader, in_order=False)
        loader.load_state_dict(state)
        return loader

    loader = made({})
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="in_order=False"):
        list(made(loader.state_dict()))
    list(batches)
    loader = made(loader.state_dict())
    loader.sampler.set_epoch(1)
    assert indices(loader) == planned(objects, 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("steps", "looks"), [(3, 1), (3, 2), (STEPS - 1, 1)])
def test_a_look_at_some_batches_does_not_use_a_resume_up(store, workers, steps, looks):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    sampler, resumed = Sampler(data), Sampler(data)
    served, loader = list(islice(sampler, 4 * steps)), loader_of(data, resumed, workers=workers)
    resumed.load_state_dict(sampler.state_dict())
    list(islice(loader, looks))
    resumed.set_epoch(0)
    assert served + indices(loader) == planned(objects) == list(resumed)


def test_a_state_is_loaded_by_torch_as_plain_values(store, folder):
    state = Sampler(with_late(store.objects(4), []), 2, 1).state_dict()
    torch.save(state, folder / "state")
    assert torch.load(folder / "state", weights_only=True) == state == saved(state)


def test_a_state_is_refused_where_what_was_trained_on_cannot_be_told(store):
    data = with_late(store.objects(COUNT), [])
    sampler = Sampler(data)
    for options in ({"batch_sampler": Growing(sampler)}, {"sampler": sampler, "in_order": False}):
        batches = iter(DataLoader(data, num_workers=1, collate_fn=list, **options))
        next(batches)
        with pytest.raises(ValueError, match="consumed="):
            sampler.state_dict()
        assert not sampler.state_dict(consumed=1)["finished"]
        list(batches)
        assert sampler.state_dict()["finished"]


@pytest.mark.parametrize("how", ["a stock batch sampler", "a snapshot now and then"])
def test_a_stateful_loader_that_resumes_by_drawing_again_keeps_to_the_plan(store, how):
    objects = store.objects(COUNT)
    plan = planned(objects)
    data = with_late(objects, plan[9:10])
    objects.set(held=[], slow=plan[9:10], slow_seconds=0.5)

    def made():
        sampler = Sampler(data, deadline=SHORT)
        options = {"batch_size": 4, "sampler": sampler, "snapshot_every_n_steps": 2}
        if how == "a stock batch sampler":
            options = {"batch_sampler": BatchSampler(sampler, 4, False)}
        return StatefulDataLoader(data, num_workers=1, collate_fn=list, **options)

    loader, resumed = made(), made()
    served = indices(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert served + indices(resumed) == plan


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_saved_after_its_loop_does_not_serve_that_epoch_again(store, workers):
    objects = store.objects(COUNT)
    data = with_late(objects, [])
    sampler, loader = stateful(data, workers)
    loader.state_dict()
    sampler.set_epoch(1)
    assert indices(loader) == planned(objects, 1)
    sampler, loader = stateful(data, workers, loader.state_dict())
    served = [(sampler.set_epoch(epoch), indices(loader))[1] for epoch in (1, 2)]
    assert served == [[], planned(objects, 2)]


def test_a_loop_that_starts_before_the_saved_epoch_is_refused(store):
    data = with_late(store.objects(COUNT), [])
    sampler, loader = stateful(data, 0)
    sampler.set_epoch(2)
    next(iter(loader))
    plain = Sampler(data)
    plain.load_state_dict(sampler.state_dict())
    for resumed, batches in [(plain, plain), stateful(data, 0, loader.state_dict())]:
        resumed.set_epoch(0)
        with pytest.raises(ValueError, match="start the loop at epoch 2"):
            list(batches)


def test_consumed_counts_from_the_resume_and_keeps_late_samples_owed(store):
    objects = store.objects(80)
    data = with_late(objects, planned(objects)[2:4])
    served, state = [], Sampler(data).state_dict()
    for steps in (3, 2):
        sampler = Sampler(data, deadline=SHORT)
        sampler.load_state_dict(state)
        served += indices(islice(loader_of(data, sampler, workers=2), steps))
        state = saved(sampler.state_dict(consumed=4 * steps))
    with pytest.raises(ValueError, match="consumed"):
        sampler.state_dict(consumed=70)
    objects.release()
    sampler.load_state_dict(state)
    assert sorted(served + list(sampler)) == list(range(80))


def test_a_state_does_not_grow_with_the_epoch(store):
    sampler = Sampler(tailcut.Dataset(store.objects(1000).url), on_late="wait")
    sizes = [len(json.dumps(sampler.state_dict())) for _ in sampler]
    assert (len(sizes), max(sizes) < 1000) == (1000, True)


def test_the_count_replaced_survives_a_resume(store):
    objects = store.objects(20)
    data, options = with_late(objects, [3]), {"deadline": SHORT, "max_replace": "3%", "epochs": 2}
    sampler = Sampler(data, **options)
    assert 3 not in list(sampler)
    resumed = Sampler(data, **options)
    resumed.load_state_dict(saved(sampler.state_dict()))
    resumed.set_epoch(1)
    assert sorted(resumed) == list(range(20))


def interrupted(data, world_size, taken, states=None):
    served, after = [], []
    for rank in range(world_size):
        sampler = Sampler(data, world_size, rank, deadline=SHORT)
        if states:
            sampler.load_state_dict(states)
        served += islice(sampler, taken)
        after.append(saved(sampler.state_dict()))
    return served, after


@pytest.mark.parametrize("sizes", [(2, 3, 1), (3, 2, 4), (1, 4, 2)])
def test_a_run_resumes_on_other_world_sizes(store, sizes):
    objects = store.objects(120)
    data = with_late(objects, planned(objects)[:3])
    first, states = interrupted(data, sizes[0], 12)
    second, states = interrupted(data, sizes[1], 12, states[::-1])
    objects.release()
    third, _ = interrupted(data, sizes[2], None, states)
    assert sorted(first + second + third) == list(range(120))


def test_a_state_that_does_not_fit_is_refused(store):
    data = with_late(store.objects(60), [])
    _, states = interrupted(data, 3, 5)
    other = tailcut.Dataset(store.objects(61).url)
    for sampler, state, message in [
        (Sampler(data, 2, 0), states[:2], "each of the 3"),
        (Sampler(data, 2, 0), states[0], "each of the 3"),
        (Sampler(data, 2, 0), [states[0]] * 3, "each of the 3"),
        (Sampler(data, 3, 1), states[0], "each rank's state"),
        (Sampler(data, 3, 0, seed=1), states[0], "seed"),
        (Sampler(other, 3, 0), states[0], "another dataset"),
        (Sampler(data), {"epoch": 1}, "not a state"),
        (Sampler(data, 3, 0), {**states[0], "version": 99}, "upgrade"),
    ]:
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict(state)


def test_rank_zeros_state_serves_every_rank_between_epochs(store):
    objects = store.objects(30)
    data = with_late(objects, [])
    _, states = interrupted(data, 2, None)
    sampler = Sampler(data, 2, 1)
    sampler.load_state_dict(states[0])
    sampler.set_epoch(1)
    assert list(sampler) == planned(objects, 1, num_replicas=2, rank=1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_weighted_order_resumes_with_the_same_draw(store, workers, own_generator):
    data = with_late(store.objects(30), [])

    def begin(seed, state=None):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        order = WeightedRandomSampler(range(30), 60, generator=generator)
        return stateful(data, workers, state, order=order)[1]

    whole = indices(begin(seed=1))
    loader = begin(seed=1)
    served = indices(islice(loader, 4))
    loader = begin(seed=2, state=loader.state_dict())
    served += indices(islice(loader, 4))
    served += indices(begin(seed=3, state=loader.state_dict()))
    assert served == whole
    assert max(Counter(whole).values()) > 1


@pytest.mark.parametrize("steps", [0, 15])
def test_a_weighted_orders_own_generator_goes_on_after_a_resume_between_epochs(store, steps):
    data = with_late(store.objects(30), [])

    def weighted():
        return WeightedRandomSampler(range(30), 60, generator=torch.Generator().manual_seed(1))

    reference = weighted()
    draws = [list(reference) for _ in range(3)]
    sampler = Sampler(data, order=weighted())
    assert list(sampler) == draws[0]
    sampler.set_epoch(1)
    served = list(islice(sampler, 4 * steps))
    resumed = Sampler(data, order=weighted())
    resumed.load_state_dict(saved(sampler.state_dict()))
    resumed.set_epoch(2 if served else 1)
    assert list(resumed) == draws[2 if served else 1]


def test_a_state_of_version_1_resumes(store):
    fixture = Path(__file__).parents[2] / "tests/fixtures/v1/sampler.json"
    sampler = Sampler(tailcut.Dataset(store.objects(12).url), seed=7, on_late="wait")
    sampler.load_state_dict(json.loads(fixture.read_text()))
    assert (sampler.epoch, list(sampler)) == (2, [3, 10, 11, 8, 9, 7, 6])
