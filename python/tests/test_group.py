"""Nodes, each a cache folder, that share a real Valkey server."""

import pickle

import pytest
import tailcut
from loading import loader_of
from processes import eventually, python
from tailcut.torch import Sampler
from valkey_server import PASSWORD, valkey, values_in


@pytest.fixture
def group(folder):
    with valkey(folder) as (address, _):
        yield address


def test_a_script_that_ends_at_once_has_shared_what_it_read(store, group, folder, monkeypatch):
    objects = store.objects(24)
    monkeypatch.setenv("TAILCUT_GROUP", f"redis://{group}")
    monkeypatch.setenv("TAILCUT_GROUP_PASSWORD", PASSWORD)
    python(
        "import sys, tailcut; data = tailcut.Dataset(sys.argv[1], cache_size=0, hedge_budget=0); "
        "data.__getitems__(range(24))",
        objects.url,
    )
    before = objects.reads()
    data = tailcut.Dataset(objects.url, hedge_budget=0)
    sampler = Sampler(data, on_late="wait")
    assert all(objects.is_right(sample) for batch in loader_of(data, sampler) for sample in batch)
    stats = sampler.stats()
    assert 0 < stats["group_hits"] <= 24 - stats["hits"]
    assert objects.reads() == before


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_use_the_group_with_its_password(store, group, context):
    objects = store.objects(12)
    options = {"group": f"redis://:{PASSWORD}@{group}", "cache_size": 0, "hedge_budget": 0}
    data = tailcut.Dataset(objects.url, **options)
    assert all(map(objects.is_right, data.__getitems__(range(12))))
    eventually(lambda: values_in(group) == 12)
    before = objects.reads()
    batches = loader_of(data, workers=1, multiprocessing_context=context)
    assert sum(objects.is_right(sample) for batch in batches for sample in batch) == 12
    assert objects.is_right(data[0]) and objects.reads() == before


@pytest.mark.parametrize("login", [f"default:{PASSWORD}@", f":{PASSWORD}@", f"{PASSWORD}@"])
def test_a_pickle_keeps_the_group_and_not_its_password(store, group, monkeypatch, login):
    objects = store.objects(1)
    options = {"group": f"redis://{login}{group}", "cache_size": 0, "hedge_budget": 0}
    data = tailcut.Dataset(objects.url, **options)
    assert objects.is_right(data[0])
    eventually(lambda: values_in(group) == 1)
    saved, before = pickle.dumps(data), objects.reads()
    assert PASSWORD.encode() not in saved and PASSWORD not in repr(data)
    monkeypatch.setenv("TAILCUT_GROUP_PASSWORD", PASSWORD)
    assert objects.is_right(pickle.loads(saved)[0]) and objects.reads() == before


def test_a_wrong_url_is_a_value_error_that_does_not_repeat_it(store):
    with pytest.raises(ValueError, match="the group's URL") as raised:
        tailcut.Dataset(store.objects(1).url, group=f"redis://:{PASSWORD}/x@127.0.0.1")
    assert PASSWORD not in str(raised.value)
