import multiprocessing
import pickle
import subprocess
import sys

import pytest
import tailcut
from store import SECRET


def mirrored(store, folder):
    """Objects that only their mirror brings."""
    objects = store.objects(12)
    command = [sys.executable, "-m", "tailcut", "mirror", objects.url, folder / "copy"]
    subprocess.run(command, check=True)
    objects.hold(range(12))
    return objects


def read_from_the_mirror(objects, data):
    # Not a loop over it: with no cache, reads ahead that start late fetch its samples again.
    assert all(objects.is_right(sample) for sample in data.__getitems__(range(12)))
    assert [copy["reads"] for copy in data.copies()] == [0, 12]


def test_a_mirror_survives_a_pickle_and_a_change_of_directory(store, folder, monkeypatch):
    objects = mirrored(store, folder)
    data = tailcut.Dataset(objects.url, cache_size=0, mirror="copy")
    monkeypatch.chdir("/")
    read_from_the_mirror(objects, pickle.loads(pickle.dumps(data)))
    monkeypatch.setenv("TAILCUT_MIRROR", str(folder / "copy"))
    read_from_the_mirror(objects, tailcut.Dataset(objects.url, cache_size=0))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_reads_a_mirror_with_its_own_variables(store, method):
    objects, copy = store.objects(12), store.objects(12)
    objects.hold(range(12))
    data = tailcut.Dataset(
        objects.url,
        cache_size=0,
        mirror=[f"{copy.url},env=SITE"],
        trust_mirror=True,
        storage_options={
            "SITE_AWS_ENDPOINT_URL": store.endpoint,
            "SITE_AWS_ACCESS_KEY_ID": "site",
            "SITE_AWS_SECRET_ACCESS_KEY": SECRET,
        },
    )
    context = multiprocessing.get_context(method)
    child = context.Process(target=read_from_the_mirror, args=(objects, data), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert SECRET.encode() not in pickle.dumps(data)


def test_a_pickle_holds_no_password_of_a_mirror(store):
    web = store.endpoint.replace("://", "://user:hunter2@") + "/bucket/copy?token=hunter2,trusted"
    written = pickle.dumps(tailcut.Dataset(store.objects(1).url, cache_size=0, mirror=web))
    assert b"hunter2" not in written
    assert b"/bucket/copy,trusted" in written


def test_a_mirror_that_is_named_wrongly_is_refused(store):
    with pytest.raises(ValueError, match="mirror"):
        tailcut.Dataset(store.objects(1).url, mirror="ftp://host/copy")
