"""Forks, other start methods, Ctrl-C and the interpreter's exit."""

import os
import signal
import subprocess

import pytest
import tailcut
from loading import indices, loader_of, releasing, wait_until_resident
from processes import COMMAND, PATIENCE, eventually, python
from store import Store, key_of
from tailcut.torch import Sampler
from torch.utils.data import ConcatDataset


def test_workers_fork_while_a_prefetch_is_in_flight(store, capfd):
    objects = store.objects(40, held=list(range(20, 40)))
    data = tailcut.Dataset(objects.url)
    assert objects.is_right(data[0])
    data.prefetch(range(20, 40))
    eventually(lambda: 20 in objects.reads())
    batches = iter(loader_of(data, workers=2))
    workers = batches._workers
    served = list(releasing(objects, batches, after=2))
    assert indices(served) == list(range(40))
    assert all(objects.is_right(sample) for batch in served for sample in batch)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert all(map(objects.is_right, data))
    assert capfd.readouterr().err == ""


def test_a_dataset_that_was_never_read_survives_two_forks(store, start):
    objects = store.objects(12)
    data = tailcut.Dataset(objects.url)
    assert start(lambda: indices(loader_of(data, workers=2))).result() == list(range(12))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_new_interpreters_read_under_the_same_settings(method, folder, cache_dir):
    with Store() as other:
        objects = other.objects(100_000)
        settings = {
            "cache_dir": folder / "other",
            "cache_size": "48MiB",
            "storage_options": {"AWS_ENDPOINT_URL": other.endpoint},
            "hedge_budget": 0,
        }
        # A small manifest travels in the pickle, and a large one as a file.
        used = tailcut.Dataset(objects.url, keys=map(key_of, range(4)), **settings)
        unused = tailcut.Dataset(objects.url, keys=map(key_of, range(100_000)), **settings)
        used[0]
        wait_until_resident(used, 1)
        both, wanted = ConcatDataset([used, unused]), [0, 1, 4 + 50, 4 + 99_999]
        # The worker stays, or it might end before its last write.
        options = {"multiprocessing_context": method, "persistent_workers": True}
        loader = loader_of(both, wanted, workers=1, **options)
        [batch] = loader
        assert indices([batch]) == [0, 1, 50, 99_999]
        assert all(map(objects.is_right, batch))
        assert unused[99_999] == batch[-1]
        assert objects.reads() == {0: 1, 1: 1, 50: 1, 99_999: 1}
        assert tailcut.Cache(folder / "other").status()["capacity"] == 48 << 20
        assert not cache_dir.exists()


WAITS = {
    "index": lambda data: data[0],
    "batch": lambda data: data.__getitems__([0, 1]),
    "deadline": lambda data: data.get(0, "1h"),
    "substitute": lambda data: data.get_or_substitute(0, "1h"),
    "warm": lambda data: data.warm(),
    "sampler": lambda data: list(Sampler(data, deadline="1h")),
    "loader": lambda data: list(loader_of(data, Sampler(data, on_late="wait"))),
    "listing": None,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait_and_leaves_the_dataset_usable(store, start, wait):
    objects = store.objects(2, held=[0, 1], listing_held=wait == "listing")

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = None
        with pytest.raises(KeyboardInterrupt):
            data = tailcut.Dataset(objects.url, timeout="1h")
            WAITS[wait](data)
        objects.release()
        return all(map(objects.is_right, data or tailcut.Dataset(objects.url)))

    child = start(interrupted)
    eventually(objects.listings if wait == "listing" else objects.reads)
    os.kill(child.pid, signal.SIGINT)
    assert child.result()


def test_ctrl_c_ends_the_command(store):
    objects = store.objects(1, held=[0])
    with subprocess.Popen(
        [COMMAND, "get", objects.url, "--index", "0"],
        stderr=subprocess.PIPE,
        # A shell has its background jobs ignore the signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        eventually(objects.reads)
        command.send_signal(signal.SIGINT)
        assert command.communicate(timeout=PATIENCE)[1] == b""
    assert command.returncode == -signal.SIGINT


# Each run is a fork that reaches the end of the script, and so shuts its interpreter down in full.
RUNS = """
    import os, sys, threading, tailcut
    {imports}
    for run in range({runs}):
        if os.fork() == 0:
            data = tailcut.Dataset(sys.argv[1], timeout="1h")
            {body}
            break
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_script_exits_quietly_with_reads_stalled(store):
    body = """
            data.prefetch(range(8, 40))
            threading.Thread(target=data.__getitem__, args=[8], daemon=True).start()
            samples = iter(data)
            next(samples)
    """
    objects = store.objects(40, held=list(range(8, 40)))
    done = python(RUNS.format(imports="", runs=42, body=body), objects.url)
    assert (done.stdout.split(), done.stderr) == (["0"] * 42, "")


def test_a_script_exits_quietly_with_a_loader_left_open(store):
    imports = "import tailcut.torch; from torch.utils.data import DataLoader"
    body = """
            sampler = tailcut.torch.Sampler(data, shuffle=False)
            batches = iter(DataLoader(data, 4, sampler=sampler, num_workers=run % 2))
            next(batches)
    """
    objects = store.objects(80, held=list(range(40, 80)))
    done = python(RUNS.format(imports=imports, runs=8, body=body), objects.url)
    assert (done.stdout.split(), done.stderr) == (["0"] * 8, "")


def test_a_script_exits_quietly_while_its_workers_wait_for_the_store(store):
    imports = "import tailcut.torch; from torch.utils.data import DataLoader"
    body = """
            sampler = tailcut.torch.Sampler(data, shuffle=False)
            batches = iter(DataLoader(data, 4, sampler=sampler, num_workers=1))
            next(batches)
    """
    objects = store.objects(40, held=list(range(4, 40)))
    done = python(RUNS.format(imports=imports, runs=1, body=body), objects.url)
    assert (done.stdout.split(), done.stderr) == (["0"], "")
