"""Mixtures, the loader that needs no PyTorch, and the sampler over a stream."""

import json
import math
import operator
import pickle
import signal
import threading
import time
from collections import Counter
from itertools import islice
from operator import itemgetter

import numpy
import pytest
import tailcut
import tailcut.torch
import torch.distributed.checkpoint as dcp
from loading import SHORT, indices, releasing, with_late
from processes import COMMAND, command_json, eventually, python, run
from store import content
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

LENGTH = 8


def tokens(folder, name, rows, first=0, dtype="uint16", **options):
    """Its tokens count up from `first`, in two files."""
    (folder / name).mkdir(exist_ok=True)
    for nth, part in enumerate(numpy.split(numpy.arange(rows * LENGTH) + first, 2)):
        if not (path := folder / name / f"{nth}.bin").exists():
            part.astype(dtype).tofile(path)
    return tailcut.Dataset(folder / name, dtype=dtype, **{"sequence_length": LENGTH, **options})


@pytest.fixture
def sources(folder):
    return {"web": tokens(folder, "web", 2000), "code": tokens(folder, "code", 60, 30_000)}


@pytest.fixture
def mix(sources):
    return tailcut.Mix(sources, {"web": 0.7, "code": 0.3})


def names(batch):
    return [(sample["__source__"], sample["__index__"]) for sample in batch]


def drawn(batches, count):
    return [name for batch in islice(batches, count) for name in names(batch)]


def order(mix, count, start=0, **options):
    return drawn(tailcut.Loader(mix, count, **options).stream(start), 1)


def dealt(ranks):
    return [sample for turn in zip(*ranks, strict=True) for sample in turn]


def test_the_order_is_the_same_in_every_release(mix):
    assert order(mix, 4, seed=7) == [("web", 483), ("web", 453), ("code", 32), ("web", 979)]
    far = order(mix, 3, 10**12, seed=7, shuffle="blocks", lanes=4)
    assert far == [("web", 1000), ("web", 1125), ("web", 1250)]


def test_a_batch_has_each_sample_with_its_source_or_is_one_array(mix, sources):
    batch = next(tailcut.Loader(mix, 100).stream())
    assert abs(Counter(sample["__source__"] for sample in batch)["web"] - 70) <= 1
    for sample in batch:
        exact = sources[sample["__source__"]][sample["__index__"]]
        assert sample["__key__"] == exact["__key__"]
        numpy.testing.assert_array_equal(sample["data"], exact["data"], strict=True)
    rows = next(tailcut.Loader(mix, 100, collate="numpy").stream())
    stacked = numpy.stack([sample["data"] for sample in batch])
    numpy.testing.assert_array_equal(rows, stacked, strict=True)
    assert rows.flags.writeable
    assert next(tailcut.Loader(mix, 100, collate=names).stream()) == names(batch)


def test_every_batch_has_a_type_that_holds_all_sources_tokens(folder, sources):
    wide = tokens(folder, "wide", 10, 70_000, "uint32")
    loader = tailcut.Loader(tailcut.Mix([sources["web"], wide], [3, 1]), 2, collate="numpy")
    batches = list(islice(loader.stream(), 20))
    assert {str(batch.dtype) for batch in batches} == {"uint32"}
    assert sum(row[0] >= 70_000 for batch in batches for row in batch) == 10


def test_rows_that_cannot_be_stacked_are_refused(folder, sources, store):
    short = tokens(folder, "short", 10, sequence_length=4)
    files = tailcut.Dataset(store.objects(4).url)
    for other, words in ((short, "one sequence_length="), (files, "are numbers")):
        loader = tailcut.Loader(tailcut.Mix([sources["code"], other], [1, 1]), 4, collate="numpy")
        with pytest.raises(ValueError, match=words):
            next(loader.stream())


def test_the_order_does_not_depend_on_how_the_weights_were_written(mix, sources):
    backwards = dict(reversed(sources.items()))
    for same in (
        tailcut.Mix(backwards, numpy.array([3, 7])),
        tailcut.Mix(sources, stages=[(0, {"code": 30, "web": 70}), (5e1, [7, 3])]),
        pickle.loads(pickle.dumps(mix)),
    ):
        assert order(same, 200) == order(mix, 200)
    listed = tailcut.Mix(list(sources.values()), [0.7, 0.3])
    assert order(listed, 200) == [(int(name == "code"), at) for name, at in order(mix, 200)]
    assert Counter(order(tailcut.Mix(sources), 2060)).most_common(1)[0][1] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": {"web": -1, "code": 2}}, '"web" is -1, which is negative'),
        ({"weights": {"web": math.nan, "code": 2}}, '"web" is NaN, which is not finite'),
        ({"weights": [1, math.inf]}, '"code" is inf, which is not finite'),
        ({"weights": [1, None]}, "'code' is None, which is not a finite number"),
        ({"weights": [0, 0]}, "all zero"),
        ({"weights": {"web": 1, "cod": 1}}, '"cod" is for an unknown source.*"code"'),
        ({"weights": {"web": 1}}, '"code" has no weight'),
        ({"weights": [1, 2, 3]}, "3 weights for 2 sources"),
        ({"stages": [(5, [1, 1])]}, "first stage is from 5"),
        ({"stages": [(0, [1, 1]), (9, [1, 2]), (9, [2, 1])]}, "rising order"),
        ({"stages": [(0, [1, 1]), (9, [0, 0])]}, "from position 9 are all zero"),
        ({"stages": []}, "stages= is empty"),
        ({"weights": [1, 1], "stages": [(0, [1, 1])]}, "leave out"),
    ],
)
def test_bad_weights_are_refused_with_their_cause(sources, options, words):
    with pytest.raises(ValueError, match=words):
        tailcut.Mix(sources, **options)


def test_bad_sources_are_refused_with_their_cause(mix, sources):
    with pytest.raises(ValueError, match='"none" is empty'):
        tailcut.Mix({**sources, "none": Subset(sources["web"], [])})
    with pytest.raises(ValueError, match="no sources"):
        tailcut.Mix({})
    with pytest.raises(TypeError, match="'inner' is a Mix"):
        tailcut.Mix({"inner": mix})


def test_one_ranks_state_resumes_any_world_size_with_the_same_steps(mix):
    loader = tailcut.Loader(mix, 6, rank=1, world_size=2)
    assert drawn(loader.stream(start=120), 5) == order(mix, 60, 120)[1::2]
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["consumed"] == 180
    ranks = [tailcut.Loader(mix, 4, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(state)
        # A look at a batch does not use the state up.
        next(loader.stream())
    assert dealt(drawn(loader.stream(), 5) for loader in ranks) == order(mix, 60, 180)
    assert {loader.state_dict()["consumed"] for loader in ranks} == {240}


def test_a_state_of_another_mixture_is_refused_and_a_later_stage_is_not(folder, mix, sources):
    loader = tailcut.Loader(mix, 10)
    drawn(loader.stream(), 10)
    state, first = loader.state_dict(), {"web": 7, "code": 3}
    more = {**sources, "maths": tokens(folder, "maths", 20)}
    for other, words in (
        (tailcut.Mix(sources, [1, 1]), "other weights from position 0"),
        (tailcut.Mix(more, [7, 3, 1]), "other sources"),
        (tailcut.Mix({**sources, "code": more["maths"]}, first), "other sources"),
        (tailcut.Mix(sources, stages=[(0, first), (99, [1, 1])]), "from position 99.*position 100"),
        (sources["web"], "state is of a mixture"),
    ):
        with pytest.raises(ValueError, match=words):
            tailcut.Loader(other, 10).load_state_dict(state)
    later = tailcut.Loader(tailcut.Mix(more, stages=[(0, first), (100, {"maths": 1})]), 20)
    later.load_state_dict(state)
    assert sorted(drawn(later.stream(), 1)) == [("maths", index) for index in range(20)]
    later.load_state_dict(state)
    with pytest.raises(ValueError, match="is of a stream"):
        next(later.epoch(0))


def test_an_epoch_has_the_order_of_the_command_and_resumes(folder, sources):
    options = ["--dtype", "uint16", "--sequence-length", LENGTH, "--seed", 7, "--epoch", 1]
    lines = run(COMMAND, "epoch", folder / "code", *options, "--on-late", "wait", "--samples", "-")
    expected = [json.loads(line)["index"] for line in lines.stdout.splitlines()]

    def loader():
        return tailcut.Loader(sources["code"], 7, seed=7, on_late="wait")

    def indices(batches):
        return [sample["__index__"] for batch in batches for sample in batch]

    first, second = loader(), loader()
    served = indices(islice(first.epoch(1), 3))
    second.load_state_dict(first.state_dict())
    assert served + indices(second.epoch(second.state_dict()["epoch"])) == expected
    assert indices(islice(loader().stream(start=60), 8)) == expected[:56]


def test_sources_differ_in_format_and_store_and_keep_their_transforms(folder, sources, store):
    class Doubled(tailcut.Dataset):
        def __getitem__(self, index):
            return {"twice": 2 * super().__getitem__(index)["__index__"]}

    (folder / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(9)))
    lines = tailcut.Dataset(folder / "a.jsonl", transform=lambda it: json.loads(it["data"]))
    objects = store.objects(5)
    mix = tailcut.Mix(
        {
            "files": tailcut.Dataset(objects.url),
            "odd": Subset(lines, [1, 3, 7]),
            "own": Doubled(store.objects(4).url),
        }
    )
    batch = next(tailcut.Loader(mix, 12).stream())
    assert sorted(map(repr, batch)) == sorted(repr(mix[index]) for index in range(12))
    assert mix.__getitems__([11, 0, 5]) == [mix[11], mix[0], mix[5]]
    assert (mix[-1], mix[7]) == ({"twice": 6, "__source__": "own"}, {"n": 7, "__source__": "odd"})
    assert objects.is_right(mix[2])


@pytest.mark.parametrize("step", [0, 0.005])
def test_large_samples_are_whole_whichever_thread_copies_them_and_in_any_order(store, step):
    objects = store.objects(96, size=(size := 300 << 10))
    plan = indices(tailcut.Loader(with_late(objects, [], cache_dir="other"), 4).epoch(0))
    data = with_late(objects, plan[8:10])
    next(tailcut.Loader(data, 4).epoch(0))
    loader, samples = tailcut.Loader(data, 4, on_late="swap", deadline=SHORT), []
    for batch in releasing(objects, loader.epoch(0), after=5):
        samples += batch
        time.sleep(step)
    assert indices([samples]) != plan and sorted(indices([samples])) == list(range(96))
    assert all(sample["data"] == content(sample["__index__"], size) for sample in samples)


def test_the_loader_needs_no_pytorch_and_no_other_process(folder, sources):
    script = """
        import multiprocessing, sys, tailcut
        mix = tailcut.Mix([tailcut.Dataset("web", dtype="uint16", sequence_length=8)])
        print(next(tailcut.Loader(mix, 3, collate="numpy").stream()).shape, "torch" in sys.modules)
        print(multiprocessing.active_children())
    """
    done = python(script)
    assert (done.stdout, done.stderr) == ("(3, 8) False\n[]\n", "")


def test_a_stream_waits_without_the_gil_and_counts_whose_fault_that_was(folder, store, sources):
    objects = store.objects(40)
    objects.hold(range(40))
    mix = tailcut.Mix({"slow": tailcut.Dataset(objects.url), "code": sources["code"]}, [1, 3])
    sources["code"].warm()
    loader = tailcut.Loader(mix, 8, ledger="ledger.jsonl")

    def release():
        eventually(lambda: "sources" in loader.stats() and objects.reads())
        threading.Event().wait(0.5)
        objects.release()

    threading.Thread(target=release).start()
    assert drawn(loader.stream(), 20) == order(mix, 160)
    slow, code = itemgetter("slow", "code")(loader.stats()["sources"])
    counts = itemgetter("weight", "samples", "share", "passes")
    assert (counts(slow), counts(code)) == ((0.25, 40, 0.25, 1.0), (0.75, 120, 0.75, 2.0))
    assert (slow["waits"] > 0, slow["wait_seconds"] > 0, code["waits"]) == (True, True, 0)
    reported = command_json("report", "ledger.jsonl")["sources"]
    assert [(it["name"], counts(it)) for it in reported] == [
        ("slow", counts(slow)),
        ("code", counts(code)),
    ]


def test_a_stream_is_warmed_for_its_next_positions(store):
    objects = store.objects(1000)
    mix = tailcut.Mix([tailcut.Dataset(objects.url)])
    loader = tailcut.Loader(mix, 5, rank=1, world_size=2, window=1, lookahead=0)
    assert loader.warm(100, start=300, check=True)["resident"] == 0
    assert itemgetter("samples", "resident")(loader.warm(100, start=300)) == (50, 50)
    fetched = set(objects.reads())
    assert fetched == {index for _, index in drawn(loader.stream(300), 10)}
    assert loader.stats()["hits"] == 50
    assert loader.warm(100)["resident"] == loader.warm(100, start=400, check=True)["resident"] == 50


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_serves_the_stream_in_passes(mix, workers):
    def serve(rank, epoch):
        sampler = tailcut.torch.Sampler(mix, 2, rank, seed=7, samples=96)
        sampler.set_epoch(epoch)
        loader = DataLoader(mix, 8, sampler=sampler, collate_fn=names, num_workers=workers)
        assert len(loader) == 6
        served = [name for batch in loader for name in batch]
        assert sum(it["samples"] for it in sampler.stats()["sources"].values()) == 48
        return served

    passes = [dealt(serve(rank, epoch) for rank in range(2)) for epoch in range(2)]
    assert passes[0] + passes[1] == order(mix, 192, seed=7)


def test_a_stateful_loader_resumes_a_pass_on_another_world_size(mix):
    def loader(rank, size):
        sampler = tailcut.torch.Sampler(mix, size, rank, samples=240)
        sampler.set_epoch(2)
        return sampler, StatefulDataLoader(mix, 12 // size, sampler=sampler, collate_fn=names)

    sampler, first = loader(0, 2)
    batches = iter(first)
    assert len(list(islice(batches, 5))) == 5
    state, ranks = sampler.state_dict(), [loader(rank, 3) for rank in range(3)]
    for sampler, _ in ranks:
        sampler.load_state_dict(state)
    rest = dealt([name for batch in batches for name in batch] for _, batches in ranks)
    assert rest == order(mix, 180, 2 * 240 + 60)


@pytest.mark.parametrize("under_a_sampler", [False, True])
def test_a_missing_sample_is_replaced_by_the_same_one_on_any_world_size(store, under_a_sampler):
    objects = store.objects(60)
    objects.set(refused={"7": 404, "8": 404})
    data = tailcut.Dataset(objects.url, transform=itemgetter("__index__"))

    def serve(rank, size, **options):
        options |= {"on_error": "replace", "samples": 60}
        if under_a_sampler:
            sampler = tailcut.torch.Sampler(data, size, rank, **options)
            return list(DataLoader(data, None, sampler=sampler))
        loader = tailcut.Loader(data, 1, rank=rank, world_size=size, **options)
        return [index for (index,) in loader.epoch(0)]

    alone = serve(0, 1, max_replace=0.2)
    assert (len(alone), set(alone)) == (60, set(range(60)) - {7, 8})
    assert dealt(serve(rank, 3, max_replace=0.2) for rank in range(3)) == alone
    with pytest.raises(FileNotFoundError, match="raise max_replace="):
        serve(0, 1, max_replace=0.02)


def test_ranks_find_their_shares_and_a_checkpoint_keeps_one_state_for_all(folder, job, sources):
    def train(join):
        loader = tailcut.Loader(tailcut.Mix(sources, [7, 3]), 5)
        join()
        served = drawn(loader.stream(), 3)
        dcp.save({"loader": loader}, checkpoint_id=folder / "saved")
        return served

    mix = tailcut.Mix(sources, [7, 3])
    assert dealt(job(train)) == order(mix, 30)
    loader = tailcut.Loader(mix, 10)
    dcp.load({"loader": loader}, checkpoint_id=folder / "saved")
    assert drawn(loader.stream(), 1) == order(mix, 10, 30)


def test_ranks_with_different_weights_find_out(job, sources):
    def train(join):
        loader = tailcut.Loader(tailcut.Mix(sources, [7, 3 + join()]), 5)
        with pytest.raises(ValueError, match=r"the weights .* give them the same"):
            next(loader.stream())

    job(train)


def test_a_stride_overlaps_rows_and_leaves_what_is_cached_without_one_valid(folder, store):
    plain = tokens(folder, "web", 100)
    assert plain.warm()["resident"] == 100
    strided = tokens(folder, "web", 100, sequence_length=LENGTH + 1, stride=LENGTH)
    assert len(strided) == 98
    assert [row["data"].tolist() for row in (strided[1], strided[49])] == [
        list(range(8, 17)),
        list(range(400, 409)),
    ]
    strided.warm()
    strided.save_manifest("web.manifest")
    assert tailcut.Dataset("web.manifest")[1]["data"].tolist() == list(range(8, 17))
    same = tokens(folder, "web", 100, stride=LENGTH)
    assert (same.fingerprint, same.warm(check=True)["resident"]) == (plain.fingerprint, 100)
    assert tokens(folder, "web", 100, stride=3)[1]["data"].tolist() == list(range(3, 11))


def test_300_sources_that_dwarf_the_cache_all_get_a_place_in_it_within_256_descriptors(folder):
    script = """
        import os, resource, tailcut
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        sources = []
        for nth in range(300):
            os.mkdir(str(nth))
            with open(f"{nth}/a.bin", "wb") as file:
                file.truncate(1 << 37)
            options = {"dtype": "uint16", "sequence_length": 64, "cache_size": "1GiB"}
            sources.append(tailcut.Dataset(str(nth), **options))
        loader = tailcut.Loader(tailcut.Mix(sources), 600, window=600, lookahead=0)
        print(loader.warm(600, start=10**12)["resident"], len(next(loader.stream(10**12))))
    """
    done = python(script)
    assert (done.stdout, done.stderr) == ("600 600\n", "")


@pytest.mark.parametrize("by_state", [False, True])
def test_a_ledger_replays_a_stream_across_a_resume(store, by_state):
    objects = store.objects(60)
    mix = tailcut.Mix([tailcut.Dataset(objects.url)])
    bad = order(tailcut.Mix([tailcut.Dataset(objects.url, cache_size=0)]), 30)
    objects.set(refused={str(bad[position][1]): 404 for position in (3, 4, 25)})

    def loader(rank, **options):
        return tailcut.Loader(mix, 5, rank=rank, world_size=2, max_replace=0.5, **options)

    recording = {"on_error": "replace", "ledger": "{rank}.jsonl"}
    first, resumed = ([loader(rank, **recording) for rank in range(2)] for _ in range(2))
    served = [drawn(it.stream(), 2) for it in first]
    for rank, it in enumerate(resumed):
        if by_state:
            it.load_state_dict(first[0].state_dict())
        served[rank] += drawn(it.stream(None if by_state else 20), 2)
    assert [drawn(loader(rank, replay="{rank}.jsonl").stream(), 4) for rank in range(2)] == served
    assert sum(map(operator.ne, dealt(served), bad)) == 3


def test_a_later_stage_of_shards_leaves_the_block_shuffle_of_files_as_it_was(store, sources):
    files = {name: tailcut.Dataset(store.objects(30).url) for name in "ab"}
    later = tailcut.Mix({**files, **sources}, stages=[(0, {"a": 1, "b": 2}), (1e9, [1] * 4)])
    assert order(later, 99, shuffle="blocks") == order(
        tailcut.Mix(files, [1, 2]), 99, shuffle="blocks"
    )


def test_batches_end_when_a_state_is_loaded(mix):
    loader = tailcut.Loader(mix, 2)
    batches = loader.stream()
    next(batches)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="a state was loaded"):
        next(batches)


def test_signed_and_unsigned_tokens_stay_integers(folder):
    sources = [tokens(folder, dtype, 4, dtype=dtype) for dtype in ("uint64", "int32")]
    for size in (1, 4):
        batches = tailcut.Loader(tailcut.Mix(sources), size, collate="numpy").stream()
        assert {str(batch.dtype) for batch in islice(batches, 4)} == {"int64"}


@pytest.mark.parametrize("handler", ["none", "before", "after"])
def test_a_cache_that_is_cut_short_under_a_warm_stream_costs_only_misses(sources, handler):
    script = """
        import faulthandler, itertools, mmap, os, pathlib, sys, tailcut
        def serve():
            for rows in itertools.islice(batches, 100):
                assert (rows[:, 1:] == rows[:, :-1] + 1).all()
        if sys.argv[1] == "before":
            faulthandler.enable()
        data = tailcut.Dataset("web", dtype="uint16", sequence_length=8)
        data.warm()
        batches = tailcut.Loader(data, 100, collate="numpy").stream()
        serve()
        assert ".segment" in pathlib.Path("/proc/self/maps").read_text()
        if sys.argv[1] == "after":
            faulthandler.enable()
            serve()
        for path in pathlib.Path("cache/data").iterdir():
            os.truncate(path, 0)
        serve()
        print("served", flush=True)
        with open("own", "w+b") as file:
            file.truncate(4096)
            own = mmap.mmap(file.fileno(), 4096)
            file.truncate(0)
        own[0]
    """
    done = python(script, handler)
    assert (done.stdout, done.returncode) == ("served\n", -signal.SIGBUS), done.stderr
    assert ("Fatal Python error: Bus error" in done.stderr) == (handler != "none")
