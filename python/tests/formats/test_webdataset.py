import tarfile

import pytest
import tailcut
import webdataset
from comparing import noise
from references import picture, read_all, read_webdataset, write_tar, write_webdataset


def samples(first, count):
    # Sizes on both sides of tar's blocks of 512 bytes.
    sizes = [0, 1, 511, 512, 513, 5000, 70_000]
    return [
        {"__key__": f"{n:05}", "jpg": noise(n, sizes[n % len(sizes)]), "cls": b"%d" % n}
        for n in range(first, first + count)
    ]


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tgz", "tar.xz", "tar.bz2"])
def test_shards_match_webdatasets_reader(shards, check, ending):
    for shard in range(3):
        write_webdataset(shards / f"train-{shard}.{ending}", samples(100 * shard, 20 + shard))
    check(read_all(shards, read_webdataset))


def test_members_that_shard_writer_encodes_come_as_stored(shards, check):
    with webdataset.ShardWriter(str(shards / "%03d.tar"), maxcount=7, verbose=0) as writer:
        for n in range(20):
            fields = {"png": picture(n), "json": {"n": n}, "cls": n, "txt.gz": "é" * n}
            writer.write({"__key__": f"größe/{n}", **fields})
    check(read_all(shards, read_webdataset))


def test_upper_case_and_dotted_extensions_are_named_as_webdataset_names_them(shards, check):
    fields = ["JPG", "left.Depth.PNG", "seg.png"]
    write_webdataset(
        shards / "a.tar",
        [{"__key__": f"V1.0/Img{n}", **{f: noise(f, n) for f in fields}} for n in range(5)],
    )
    check(read_all(shards, read_webdataset))


def test_columns_select_members(shards, check):
    write_webdataset(shards / "a.tar", samples(0, 10))
    expected = read_all(shards, read_webdataset)
    check([(key, {"cls": fields["cls"]}) for key, fields in expected], columns=["cls"])


def test_a_dot_in_a_folders_name_does_not_end_the_samples_name(shards, check):
    members = [("./v1.0/1.jpg", b"a"), ("./v1.0/1.seg.png", b"b"), ("./v1.0/2.jpg", b"c")]
    write_tar(shards / "a.tar", members)
    expected = read_all(shards, read_webdataset)
    assert [list(fields) for _, fields in expected] == [["jpg", "seg.png"], ["jpg"]]
    check(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"format": tarfile.PAX_FORMAT, "pax_headers": {"comment": "a global header"}},
        {"format": tarfile.GNU_FORMAT},
        {"format": tarfile.USTAR_FORMAT},
    ],
    ids=["pax", "gnu", "ustar"],
)
def test_long_names_and_folder_entries_match_tarfile(shards, check, options):
    members = []
    for n in range(6):
        parent = f"é{n}".ljust(120, "d")
        members += [(parent, None), (f"{parent}/".ljust(196, "n") + ".bin", noise(n, 300 * n))]
    write_tar(shards / "a.tar", members, **options)
    with tarfile.open(shards / "a.tar") as archive:
        expected = [
            (
                f"a.tar#{member.name.removesuffix('.bin')}",
                {"bin": archive.extractfile(member).read()},
            )
            for member in archive
            if member.isfile()
        ]
    check(expected)


COMPANIONS = [
    ("._1.jpg", b"fork"),
    ("1.jpg", b"image"),
    ("._1.cls", b"fork"),
    ("1.cls", b"7"),
    (".DS_Store", b"finder"),
]


def test_macos_companions_in_a_tar_neither_become_samples_nor_split_one(shards, check):
    write_tar(shards / "a.tar", COMPANIONS)
    check([("a.tar#1", {"jpg": b"image", "cls": b"7"})])


def test_macos_companions_in_a_folder_are_not_samples(shards, bucket):
    for name, content in COMPANIONS:
        (shards / name).write_bytes(content)
    for location in (shards, bucket.url(shards)):
        assert list(tailcut.Dataset(location).keys()) == ["1.cls", "1.jpg"]


def test_empty_tars_first_in_the_middle_and_last_hold_no_samples(shards, check):
    for shard, count in enumerate([0, 5, 0, 7, 0]):
        write_webdataset(shards / f"{shard}.tar", samples(100 * shard, count))
    check(read_all(shards, read_webdataset))


@pytest.mark.parametrize(
    ("pattern", "include"),
    [("/train-{01..02}.tar", None), ("/train-*[12].tar", None), ("", "train-0[12].tar")],
)
def test_braces_globs_and_include_select_shards(shards, bucket, pattern, include):
    for shard in range(4):
        write_webdataset(shards / f"train-{shard:02}.tar", samples(100 * shard, 3))
    expected = [key for key, _ in read_all(shards, read_webdataset, "train-0[12].tar")]
    for root in (str(shards), bucket.url(shards)):
        assert list(tailcut.Dataset(root + pattern, include=include).keys()) == expected
