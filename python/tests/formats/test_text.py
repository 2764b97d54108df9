"""CSV, text and JSON, as Python, pandas, pyarrow and Hugging Face's datasets write them."""

import csv

import datasets
import pandas
import pyarrow
import pyarrow.csv
import pytest
from comparing import rows

TEXTS = [
    "null",
    "",
    "NA",
    "007",
    " pad ",
    'say "hi"',
    '"',
    "a,b;c\td|e",
    "two\nlines",
    "\r\n",
    "語\u2028",
]
TABLE = pandas.DataFrame({"text": TEXTS, "n": range(len(TEXTS)), "a, b": TEXTS[::-1]})


def by_pandas(path, **options):
    table = pandas.read_csv(path, dtype=str, keep_default_na=False, **options)
    return rows(path, table.to_dict("records"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train.csv", {}),
        ("train.csv", {"encoding": "utf-8-sig", "lineterminator": "\r\n", "sep": ";"}),
        ("train.csv", {"quoting": csv.QUOTE_ALL, "sep": "|"}),
        ("train.csv", {"encoding": "utf-16", "sep": "\t"}),
        ("train.tsv", {"sep": "\t", "quoting": csv.QUOTE_NONNUMERIC}),
        ("train.csv.gz", {}),
        ("train.csv.zst", {}),
        ("train.csv.xz", {}),
        ("train.tsv.bz2", {"sep": "\t"}),
    ],
)
def test_what_pandas_writes_matches_pandas(shards, check, name, options):
    TABLE.to_csv(shards / name, **options)
    same = {key: options[key] for key in ("sep", "encoding") if key in options}
    check(by_pandas(shards / name, **same))


@pytest.mark.parametrize("dialect", ["excel", "excel-tab", "unix"])
def test_what_python_writes_matches_python(shards, check, dialect):
    path = shards / "table.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, dialect).writerows([TABLE.columns, *TABLE.to_numpy()])
    with path.open(newline="") as file:
        check(rows(path, csv.DictReader(file, dialect=dialect)))


def test_what_pyarrow_writes_matches_and_columns_select(shards, check):
    for n in range(2):
        pyarrow.csv.write_csv(pyarrow.Table.from_pandas(TABLE), shards / f"part-{n}.csv")
    expected = [row for n in range(2) for row in by_pandas(shards / f"part-{n}.csv")]
    check(expected)
    check([(key, {"n": row["n"]}) for key, row in expected], columns=["n"])


def test_repeated_and_missing_names_are_those_of_pandas(shards, check):
    (shards / "t.csv").write_text("a,,a,a.1,a,\n1,2,3,4,5,6\n")
    check(by_pandas(shards / "t.csv"))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_of_text_match_datasets(shards, check, folder, end):
    path = shards / "train.txt"
    path.write_bytes(end.join(["one", "", " two\u2029\x85\x0b ", "語", ""]).encode())
    loaded = datasets.Dataset.from_text(str(path), cache_dir=folder / "hf")
    check(rows(path, ({"data": text.encode()} for text in loaded["text"])), format="text")


def test_to_json_is_a_sample_on_each_line(shards, check):
    datasets.Dataset.from_pandas(TABLE).to_json(shards / "train.json")
    lines = (shards / "train.json").read_bytes().splitlines()
    assert len(lines) == len(TABLE)
    check(rows(shards / "train.json", ({"data": line} for line in lines)))
