"""Exact reads, their errors, and local values."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from operator import itemgetter

import pytest
import tailcut
from loading import SHORT, wait_until_resident, with_late
from processes import eventually
from store import SECRET, content, key_of


def test_a_sample_is_a_plain_dict_by_index_or_by_key(store):
    data = tailcut.Dataset(store.objects(5, size=100).url)
    expected = {"__key__": key_of(3), "__index__": 3, "data": content(3, 100)}
    assert data[3] == data[-2] == data[key_of(3)] == data.get(3) == expected
    assert (len(data), data.key(3), data.index(key_of(3))) == (5, key_of(3), 3)
    assert list(data.keys()) == [key_of(index) for index in range(5)]
    assert key_of(4) in data
    assert key_of(5) not in data


def test_a_batch_is_read_side_by_side_without_the_gil(store):
    objects = store.objects(8, held=list(range(8)))
    data = tailcut.Dataset(objects.url, transform=itemgetter("__index__"))
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(data.__getitems__, [7, key_of(2), 7, 0])
        eventually(lambda: set(objects.reads()) == {0, 2, 7})
        objects.release()
        assert batch.result() == [7, 2, 7, 0]


def test_a_batch_goes_through_a_subclass(store):
    class Keys(tailcut.Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["__key__"]

    assert Keys(store.objects(3).url).__getitems__([2, 0]) == [key_of(2), key_of(0)]


def test_a_key_list_or_a_manifest_lists_nothing(store, folder):
    objects = store.objects(10)
    (folder / "keys.txt").write_text(f"{key_of(7)}\n{key_of(2)}\n")
    listed = tailcut.Dataset(objects.url, keys=folder / "keys.txt")
    listed.save_manifest(folder / "manifest")
    given = tailcut.Dataset(objects.url, keys=[key_of(7), key_of(2)])
    for data in (listed, given, tailcut.Dataset(folder / "manifest")):
        assert [sample["data"] for sample in data] == [content(7, 256), content(2, 256)]
    assert objects.listings() == 0


def test_include_keeps_the_keys_that_match(store):
    data = tailcut.Dataset(store.objects(25).url, include="*3")
    assert list(data.keys()) == [key_of(3), key_of(13), key_of(23)]


@pytest.mark.parametrize("deadline", [0.02, "20ms", timedelta(milliseconds=20)])
def test_a_read_goes_on_past_its_deadline(store, deadline):
    objects = store.objects(2, held=[1])
    data = tailcut.Dataset(objects.url, hedge_budget=0)
    with pytest.raises(TimeoutError, match=key_of(1)):
        data.get(1, deadline)
    objects.release()
    wait_until_resident(data, 1)
    assert objects.is_right(data[1])
    assert objects.reads() == {1: 1}


def test_a_stand_in_comes_under_its_own_key_and_names_the_late_one(store):
    objects = store.objects(10)
    sample = with_late(objects, [4], max_replace=1).get_or_substitute(4, SHORT)
    assert sample["__instead_of__"] == key_of(4) != sample["__key__"]
    assert objects.is_right(sample)


def test_nothing_stands_in_beyond_the_allowance(store):
    objects = store.objects(10)
    data = with_late(objects, [4], max_replace="1%")
    objects.set(held=[], slow=[4], slow_seconds=0.3)
    assert data.get_or_substitute(4, SHORT)["__index__"] == 4


def test_warm_counts_and_logs_what_failed(store, caplog):
    data = tailcut.Dataset(store.objects(10, refused={3: 404}).url)
    assert data.warm(check=True)["resident"] == 0
    report = data.warm()
    assert (report["samples"], report["resident"], report["failed"]) == (10, 9, 1)
    assert key_of(3) in caplog.text


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"refused": {1: 404}}, FileNotFoundError),
        ({"refused": {1: 403}}, PermissionError),
        ({"refused": {1: 500}}, ConnectionError),
        ({"held": [1]}, TimeoutError),
        ({"version": 2}, tailcut.Error),
    ],
)
def test_a_failed_read_raises_the_fitting_error_and_names_the_key(store, folder, fault, error):
    objects = store.objects(2)
    tailcut.Dataset(objects.url).save_manifest(folder / "manifest")
    data = tailcut.Dataset(folder / "manifest", timeout="300ms" if "held" in fault else "1h")
    objects.set(**fault)
    with pytest.raises(error, match=key_of(1)) as raised:
        data[1]
    assert type(pickle.loads(pickle.dumps(raised.value))) is error


def test_a_sample_that_is_not_there_is_a_lookup_error(store, folder):
    data = tailcut.Dataset(store.objects(2).url)
    for which, error in [("x", KeyError), (2, IndexError), (-3, IndexError), (0.5, TypeError)]:
        with pytest.raises(error):
            data[which]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tailcut.Dataset(folder / "nowhere")


@pytest.mark.parametrize(
    "option",
    [
        {"cache_size": "plenty"},
        {"cache_size": -1},
        {"timeout": -1},
        {"hedge_budget": "200%"},
        {"concurrency": 0},
        {"refresh": "sometimes"},
        {"engine": "paper"},
    ],
    ids=str,
)
def test_a_wrong_option_is_a_value_error(store, option):
    with pytest.raises(ValueError):
        tailcut.Dataset(store.objects(1).url, **option)


def test_a_warning_goes_through_logging_and_not_to_stderr(store, caplog, capfd):
    objects = store.objects(1)
    assert objects.is_right(tailcut.Dataset(objects.url, cache_size=10)[0])
    [record] = [record for record in caplog.records if "without a disk" in record.getMessage()]
    assert (record.name, record.levelname) == ("tailcut", "WARNING")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("used", [False, True])
def test_a_copy_has_the_samples_that_the_original_saw(store, used):
    objects = store.objects(5)
    data = tailcut.Dataset(objects.url)
    if used:
        data[0]
    objects.set(count=6)
    for again in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        assert (len(again), again.fingerprint) == (5, data.fingerprint)
        assert all(map(objects.is_right, again))
    assert objects.listings() == 1


def test_a_pickle_holds_no_credentials(store):
    secrets = {"AWS_SESSION_TOKEN": "made-up-token", "AZURE_STORAGE_ACCOUNT_KEY": "bWFkZS11cA=="}
    data = tailcut.Dataset(store.objects(1).url, storage_options=secrets)
    written = pickle.dumps([data, tailcut.Cache()]) + repr(data).encode()
    assert store.endpoint.encode() in written
    assert not [secret for secret in [SECRET, *secrets.values()] if secret.encode() in written]


def test_the_hubs_endpoint_travels_in_a_pickle_and_no_clouds_secret_does(monkeypatch):
    secrets = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "MSI_SECRET", "CLOUDSDK_AUTH_ACCESS_TOKEN"]
    for name in secrets:
        monkeypatch.setenv(name, "made-up-token")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    written = pickle.dumps(tailcut.Cache())
    assert b"http://127.0.0.1:9" in written
    assert b"made-up-token" not in written


def test_a_relative_path_survives_a_change_of_directory(folder, monkeypatch, start):
    (folder / "data").mkdir()
    (folder / "data/a").write_bytes(b"one")
    monkeypatch.chdir(folder)
    data = tailcut.Dataset("data", cache_dir="here")
    monkeypatch.chdir(folder / "data")
    assert start(lambda: data["a"]["data"]).result() == b"one"
    assert [path.name for path in (folder / "data").iterdir()] == ["a"]


def test_local_values_are_put_replaced_and_removed():
    cache = tailcut.Cache()
    cache.put("a", b"one")
    cache[b"a"] = bytearray(b"two")
    cache["empty"] = memoryview(b"")
    assert (cache["a"], cache["empty"], "empty" in cache) == (b"two", b"", True)
    del cache["a"]
    assert (cache.get("a"), cache.get("a", b"other"), "a" in cache) == (None, b"other", False)
    with pytest.raises(KeyError):
        cache["a"]


def test_local_values_are_shared_between_processes(start):
    cache = tailcut.Cache()
    cache["parent"] = b"down"
    start(lambda: cache.put("child", cache["parent"] + b" and up")).result()
    assert pickle.loads(pickle.dumps(cache))["child"] == b"down and up"
    assert cache.evict_all() > 0
    assert "child" not in cache


def test_a_value_that_does_not_fit_is_an_error():
    with pytest.raises(tailcut.Error):
        tailcut.Cache(cache_size="2MiB").put("large", bytes(4 << 20))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("size", [0, 1, 100_000])
def test_a_batch_of_hits_and_misses_is_what_single_reads_give(store, mmap, size):
    objects = store.objects(8, size)
    data = tailcut.Dataset(objects.url, mmap=mmap, hedge_budget=0)
    data.__getitems__([1, 2, 3])
    wait_until_resident(data, 3)
    batch = data.__getitems__([3, 0, 1, 3, 7])
    assert [sample["__index__"] for sample in batch] == [3, 0, 1, 3, 7]
    data.warm()
    again = data.__getitems__([3, 0, 1, 3, -1])
    assert batch == again == [data[index] for index in (3, 0, 1, 3, 7)]
    assert all(map(objects.is_right, again))
    assert objects.reads().total() == 8
    assert data.__getitems__([]) == []
    with pytest.raises(IndexError):
        data.__getitems__([0, 8])


@pytest.mark.parametrize("size", [1000, 100_000])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_hit_in_a_batch_is_read_again(store, cache_dir, caplog, mmap, size):
    objects = store.objects(8, size)
    data = tailcut.Dataset(objects.url, mmap=mmap, hedge_budget=0)
    data.warm()
    for segment in cache_dir.glob("data/*.segment"):
        if (at := segment.read_bytes().find(content(5, size))) >= 0:
            with segment.open("r+b") as file:
                file.seek(at + 500)
                file.write(b"damage")
    assert all(map(objects.is_right, data.__getitems__(range(8))))
    assert (objects.reads()[5], objects.reads().total()) == (2, 9)
    assert "damaged records" in caplog.text
