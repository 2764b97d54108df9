"""A timed training loop, its report, and the metrics endpoint."""

import contextlib
import http.client
import os
import socket

import pytest
import tailcut
from loading import indices, loader_of, with_late
from processes import Child, command_json
from tailcut.torch import Sampler


@pytest.mark.parametrize("workers", [0, 2])
def test_a_timed_loop_with_marks_names_the_slow_rank(store, folder, workers):
    data = with_late(store.objects(160), [])
    for rank in range(2):
        sampler = Sampler(data, 2, rank, ledger=folder / "ledger-{rank}")
        timed = sampler.timed(loader_of(data, sampler, workers=workers))
        assert (len(timed), timed.sampler) == (20, sampler)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for step, _ in enumerate(timed):
                with sampler.compute():
                    # Far longer than any wait that the machine can add.
                    sampler.mark_compute(3000 if rank else "1000s")
                if (epoch, step) == (1, 9):
                    break
    report = command_json("report", folder / "ledger-0", folder / "ledger-1")
    assert (report["ranks"], report["steps"], report["notes"]) == (2, 30, [])
    found = [(one["rank"], one["kind"], one["cause"]) for one in report["stragglers"]]
    assert found == [(1, "persistent", "compute")]


def test_the_report_says_what_was_not_timed_or_marked(store, folder):
    data = with_late(store.objects(40), [])
    for timed, note in [(False, "No step was timed"), (True, "Compute was not marked")]:
        for rank in range(2):
            sampler = Sampler(data, 2, rank, ledger=folder / f"ledger-{timed}")
            assert len(indices(loader_of(data, sampler)) if timed else list(sampler)) == 20
        assert note in command_json("report", folder / f"ledger-{timed}")["notes"][0]


def test_classes_are_reported_under_their_own_labels(store, folder):
    objects = store.objects(40)
    labels = [9 - index % 4 for index in range(40)]
    data = with_late(objects, [5])
    options = {"deadline": "20ms", "max_replace": "5%", "replace_within_class": True}
    assert len(list(Sampler(data, labels=labels, ledger=folder / "ledger", **options))) == 40
    objects.release()
    replacements = command_json("report", folder / "ledger")["replacements"]
    assert replacements["by_class"] == [{"class": "8", "missed": 1, "stood_in": 1}]


def scrape(address):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return dict(line.rsplit(" ", 1) for line in lines if line.startswith("tailcut_"))


def listening_sockets():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(copy.getsockname())
        except OSError:
            pass
    return found


def test_metrics_are_served_by_the_training_process_and_not_by_its_forks(store, start):
    objects = store.objects(24)

    def fork(address):
        host, port = address.split(":")
        assert (host, int(port)) not in listening_sockets()
        own = tailcut.serve_metrics(port)
        assert own != address
        return scrape(own)["tailcut_samples_total"]

    def train():
        os.environ["TAILCUT_METRICS"] = "0"
        before = listening_sockets()
        data = tailcut.Dataset(objects.url)
        [(host, port)] = listening_sockets() - before
        address = tailcut.serve_metrics()
        assert address == f"127.0.0.1:{port}" and host == "127.0.0.1"
        sampler = Sampler(data)
        assert len(list(sampler.timed(loader_of(data, sampler, workers=2)))) == 6
        return scrape(address), Child(fork, address).result()

    # In a process of its own, as an endpoint lasts as long as its process.
    counts, in_fork = start(train).result()
    assert (counts["tailcut_samples_total"], counts["tailcut_step_seconds_count"]) == ("24", "6")
    assert in_fork == "0"


def test_a_port_that_cannot_be_had_is_a_warning_and_a_wrong_address_an_error(caplog):
    with socket.socket() as taken:
        # No port follows the last. If this cannot have it, neither can tailcut.
        with contextlib.suppress(OSError):
            taken.bind(("127.0.0.1", 65535))
            taken.listen()
        assert tailcut.serve_metrics(65535) is None
    assert "taken" in caplog.text
    with pytest.raises(ValueError, match="HOST:PORT"):
        tailcut.serve_metrics("yes")
