"""Errors and warnings name keywords and keys."""

import json
import subprocess
import sys

import pytest
import tailcut


@pytest.fixture
def tokens(folder):
    (folder / "corpus").mkdir()
    (folder / "corpus" / "train --format.bin").write_bytes(bytes(64))
    return folder / "corpus"


def test_an_error_names_keywords_and_leaves_a_key_as_it_is(tokens):
    with pytest.raises(ValueError) as raised:
        tailcut.Dataset(tokens)
    assert "such as train --format.bin, " in str(raised.value)
    assert "give dtype= and sequence_length= " in str(raised.value)
    assert str(raised.value).endswith('or format="files"')


def test_the_command_of_the_package_names_flags(tokens):
    ran = subprocess.run([sys.executable, "-m", "tailcut", "ls", tokens], capture_output=True)
    assert ran.returncode == 2
    assert b"give --dtype and --sequence-length " in ran.stderr


def test_a_warning_names_keywords(folder, caplog):
    for name in ("data", "copy"):
        (folder / name).mkdir()
        (folder / name / "a").write_text("a")
    assert tailcut.Dataset(folder / "data", mirror=folder / "copy")[0]["data"] == b"a"
    assert "with trust_mirror=True " in caplog.text


@pytest.mark.parametrize(
    ("line", "kind"), [(b"{]", json.JSONDecodeError), (b'"\xff"', UnicodeDecodeError)]
)
def test_an_error_of_a_transform_keeps_its_type_and_gains_the_key(folder, line, kind):
    (folder / "a.jsonl").write_bytes(b"1\n" + line + b"\n")
    data = tailcut.Dataset(folder / "a.jsonl", transform=lambda row: json.loads(row["data"]))
    with pytest.raises(kind) as raised:
        data.__getitems__([0, 1])
    assert "'a.jsonl#1'" in str(raised.value) + str(getattr(raised.value, "__notes__", ""))


@pytest.mark.parametrize("number", [float("inf"), 10**400, -(2**70)])
def test_a_number_that_does_not_fit_is_a_value_error(tokens, number):
    for name in ("cache_size", "sequence_length", "concurrency", "timeout", "hedge_budget"):
        with pytest.raises(ValueError):
            tailcut.Dataset(tokens, format="files", **{name: number})
    with pytest.raises(ValueError):
        tailcut.Dataset(tokens, format="files").get(0, number)
