"""Many processes on one cache folder."""

import os
import pickle
import signal
import socket
import stat
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import tailcut
from loading import indices, loader_of, wait_until_resident
from processes import COMMAND, PATIENCE, command_json, eventually, fork, has_ended, run
from tailcut.torch import Sampler

NOBODY = 65534


def owner():
    return tailcut.Cache().status()["owner"]


def read_all(objects, **options):
    return all(map(objects.is_right, tailcut.Dataset(objects.url, hedge_budget=0, **options)))


def cache_all(objects, **options):
    data = tailcut.Dataset(objects.url, hedge_budget=0, **options)
    right = all(map(objects.is_right, data))
    wait_until_resident(data, objects.count)
    return right


def used_bytes(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_32_processes_open_a_folder_that_does_not_exist_yet(store, start):
    objects, barrier = store.objects(8), fork.Barrier(32)

    def reader():
        barrier.wait(PATIENCE)
        cache = tailcut.Cache()
        right = read_all(objects)
        # An owner that is starved of time is bypassed for a while.
        while True:
            with suppress(tailcut.Error):
                return right, cache.status()["owner"]
            time.sleep(0.1)

    results = [child.result() for child in [start(reader) for _ in range(32)]]
    assert set(results) == {(True, results[0][1])}


def test_processes_that_start_together_list_once_and_fetch_once(store, start):
    objects, barrier = store.objects(50, latency=(0.01, 0.01), listing_held=True), fork.Barrier(5)
    cache = tailcut.Cache()

    def reader():
        barrier.wait(PATIENCE)
        data = tailcut.Dataset(objects.url, hedge_budget=0)
        barrier.wait(PATIENCE)
        right = all(map(objects.is_right, data.__getitems__(range(50))))
        wait_until_resident(data, 50)
        return right

    children = [start(reader) for _ in range(4)]
    barrier.wait(PATIENCE)
    eventually(objects.listings)
    time.sleep(0.3)
    objects.release()
    barrier.wait(PATIENCE)
    assert all(child.result() for child in children)
    assert (objects.listings(), objects.reads()) == (1, dict.fromkeys(range(50), 1))
    assert [dataset["samples"] for dataset in cache.status()["datasets"]] == [50]


def test_latecomers_to_a_slow_download_each_get_all_of_it(store, start):
    objects, children = store.objects(1, size=1 << 20, drip=1), []
    for _ in range(8):
        children.append(start(read_all, objects))
        time.sleep(0.05)
    assert all(child.result() for child in children)


def test_a_fast_and_a_slow_reader_share_room_for_two(store, start):
    objects = store.objects(20, size=1 << 20)

    def reader(pause):
        data = tailcut.Dataset(objects.url, cache_size="3MiB")
        for index in [*range(20)] * 2:
            assert objects.is_right(data[index])
            time.sleep(pause)
        return data.warm(check=True)["resident"]

    assert all(1 <= child.result() <= 2 for child in [start(reader, 0), start(reader, 0.02)])
    assert objects.reads().total() > 20


def test_one_limit_holds_for_all_processes(store, start, cache_dir):
    limit, done = 16 << 20, fork.Semaphore(0)

    def reader(objects):
        right = read_all(objects, cache_size=limit)
        done.release()
        return right

    sizes = [20 << 10, 100 << 10, 300 << 10, 1 << 20]
    children = [start(reader, store.objects(limit // size, size)) for size in sizes]
    most = 0
    for _ in children:
        while not done.acquire(timeout=0.02):
            most = max(most, used_bytes(cache_dir))
    assert all(child.result() for child in children)
    assert limit / 4 < max(most, used_bytes(cache_dir)) <= limit


def test_a_job_that_was_killed_in_a_download_leaves_nothing_in_the_way(store, start):
    objects = store.objects(8, size=64 << 10)
    cache = tailcut.Cache(cache_size="256MiB")

    def job():
        data = tailcut.Dataset(objects.url, hedge_budget=0)
        data[0]
        wait_until_resident(data, 1)
        objects.set(cut=True)
        data.__getitems__(range(8))

    child = start(job)
    eventually(lambda: len(objects.reads()) == 8)
    [reserved], killed = cache.status()["datasets"], owner()
    # As a scheduler does, which ends the owner with the job.
    with stopped(killed):
        child.kill()
        os.kill(killed, signal.SIGKILL)
    objects.set(cut=False)
    eventually(lambda: cache.status()["datasets"][0]["bytes"] < reserved["bytes"] / 2)
    assert cache_all(objects)
    assert objects.reads()[0] == 1
    assert command_json("verify") | {"evicted": 0} == {"checked": 8, "damaged": 0, "evicted": 0}


def test_another_owner_takes_over_after_a_kill_and_no_reader_notices(store, caplog):
    objects = store.objects(400, size=16 << 10)
    data = tailcut.Dataset(objects.url, cache_size="64MiB", hedge_budget=0)
    sampler, owners = Sampler(data, window=16, on_late="swap"), []
    served = []
    for step, batch in enumerate(loader_of(data, sampler, workers=2)):
        served.append(batch)
        if step in (20, 60):
            owners.append(owner())
            os.kill(owners[-1], signal.SIGKILL)
            eventually(lambda: has_ended(owners[-1]))
    assert sorted(indices(served)) == list(range(400))
    assert all(map(objects.is_right, data))
    assert objects.reads().total() <= 440
    status = tailcut.Cache().status()
    assert (len({*owners, status["owner"]}), status["capacity"]) == (3, 64 << 20)
    assert not caplog.records


def test_a_stopped_owner_costs_speed_and_is_used_again_when_it_goes_on(store, start, caplog):
    objects = store.objects(12, size=512 << 10)
    data = tailcut.Dataset(objects.url, hedge_budget=0)
    data[0]
    wait_until_resident(data, 1)
    with stopped(owner()):
        assert all(map(objects.is_right, data))
        assert start(lambda: all(map(objects.is_right, data))).result()
        eventually(lambda: data[0] and "does not answer" in caplog.text)
    assert objects.reads()[0] == 1
    eventually(lambda: data.warm()["resident"] == 12)


def test_a_stopped_process_loses_its_claim_on_a_sample(store, start):
    objects = store.objects(1, held=[0])
    holder = start(read_all, objects)
    eventually(objects.reads)
    with stopped(holder.pid):
        objects.release()
        assert read_all(objects)
    assert holder.result()


def test_status_warm_and_evict_work_while_a_job_runs(store):
    objects = store.objects(200)
    data = tailcut.Dataset(objects.url)
    batches = iter(loader_of(data, Sampler(data, window=8), workers=2))
    served = [next(batches)]
    [listed] = command_json("status")["datasets"]
    assert listed["in_use"]
    assert command_json("warm", objects.url)["resident"] == 200
    served.append(next(batches))
    assert command_json("evict", objects.url)["freed"] > 0
    served += batches
    assert sorted(indices(served)) == list(range(200))
    assert all(objects.is_right(sample) for batch in served for sample in batch)


def test_the_server_that_python_started_exits_when_idle(start):
    pid = start(owner).result()
    assert pid != os.getpid()
    eventually(lambda: has_ended(pid))


def test_serve_leaves_a_folder_to_its_owner_and_exits_when_idle(folder):
    cache = tailcut.Cache()
    assert command_json("serve") == {"served": False}
    assert not has_ended(cache.status()["owner"])
    assert command_json("serve", "--cache-dir", folder / "other", "--idle", "100ms")["served"]


def test_a_path_too_long_for_a_socket_is_shared_all_the_same(store, start, folder, caplog):
    objects, path = store.objects(4), folder.joinpath(*["long" * 20] * 4)
    cache = tailcut.Cache(path)
    assert start(lambda: cache_all(objects, cache_dir=path)).result()
    assert command_json("status", "--cache-dir", path)["owner"] == cache.status()["owner"]
    assert read_all(objects, cache_dir=path)
    assert (objects.reads().total(), caplog.text) == (4, "")


def test_a_folder_is_for_one_user_whatever_the_umask(store, start, folder, cache_dir):
    objects = store.objects(4)

    def fill():
        os.umask(0o002)
        cache_dir.mkdir()
        return cache_all(objects)

    def as_another_user():
        os.setuid(NOBODY)
        with pytest.raises(ValueError) as raised:
            tailcut.Dataset(objects.url)
        return str(raised.value)

    cache = start(fill).result() and tailcut.Cache()
    private = [cache_dir / "owner.socket", *(cache_dir / "data").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert cache.status()["datasets"][0]["samples"] == 4
    # Only root can be a second user.
    if os.geteuid() == 0:
        folder.chmod(0o755)
        message = start(as_another_user).result()
        assert f"{cache_dir} belongs to another user" in message
        assert "a cache folder of their own" in message


def test_an_owner_of_another_version_is_named_and_bypassed(store, cache_dir, caplog):
    def greet(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as peer:
                    peer.sendall(peer.recv(12)[:8] + (999).to_bytes(4, "little"))

    assert run(COMMAND, "serve", "--idle", "1ms").returncode == 0
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(cache_dir / "owner.socket"))
        listener.listen()
        greeter = threading.Thread(target=greet, args=[listener])
        greeter.start()
        try:
            assert read_all(store.objects(4))
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            greeter.join()
    assert "protocol version 999" in caplog.text
    assert str(cache_dir) in caplog.text


def test_a_worker_does_not_bring_back_the_size_that_it_inherited(store, start):
    def capacity():
        return tailcut.Cache().status()["capacity"]

    objects = store.objects(4)
    small = tailcut.Dataset(objects.url, cache_size="4MiB")
    large = tailcut.Cache(cache_size="1GiB")
    assert start(lambda: objects.is_right(small[0])).result()
    assert objects.is_right(pickle.loads(pickle.dumps(small))[1])
    assert large.status()["capacity"] == 1 << 30
    tailcut.Dataset(objects.url, cache_size="4MiB")
    assert capacity() == 4 << 20


def test_a_dataset_opened_while_the_owner_was_stopped_is_cached_once_it_goes_on(store):
    objects, cache = store.objects(4), tailcut.Cache()
    with stopped(cache.status()["owner"]):
        data = tailcut.Dataset(objects.url, hedge_budget=0)
        assert objects.is_right(data[0])
    eventually(lambda: all(map(objects.is_right, data)) and data.warm(check=True)["resident"] == 4)


def test_the_server_holds_no_credentials(store):
    cache = tailcut.Cache()
    assert "AWS_SECRET_ACCESS_KEY" in os.environ
    with open(f"/proc/{cache.status()['owner']}/environ", "rb") as variables:
        assert b"AWS_" not in variables.read()
