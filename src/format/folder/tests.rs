//! One row for each folder: what it holds, what the user asks, and what comes of it.

use super::{
    FolderRequest, Intent,
    fuzz::{self, Decided, Files},
    names::{Role, role},
    partitions,
};
use crate::{Format, Result, Value, format::braces::expand_braces};

const LINES: &str = "{\"n\":0}\n{\"n\":1}\n";
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a214614ab2935c943f9e0ff69d22eadbb8f32b1258daaa5e2ca24d17e2393\nsize 12345\n";

/// Brace patterns between spaces. `:2M` gives a size, and `<NAME` a content.
fn files(listing: &str) -> Files {
    let mut files = Files::new();
    for item in listing.split_whitespace() {
        let (item, content) =
            item.split_once('<').map_or((item, ""), |(it, name)| (it, content(name)));
        let (pattern, size) = item.split_once(':').unwrap_or((item, "900"));
        let size = if content.is_empty() {
            size.parse::<bytesize::ByteSize>().unwrap().0
        } else {
            content.len() as u64
        };
        files.extend(
            expand_braces(pattern).unwrap().into_iter().map(|key| (key, (size, content.into()))),
        );
    }
    files
}

fn content(name: &str) -> &'static str {
    match name {
        "lines" => LINES,
        "settings" => "{\"seed\":0}\n",
        "filters" => {
            "---\nconfigs:\n- data_files: '*'\n  sep: ';'\n  filters: [[x, '>', 1]]\n---\n"
        }
        "listed" => "configs:\n- data_files: [b.jsonl, a.jsonl]\n  sep: \"\\t\"\n",
        "record" => "{\"n\":0}\n",
        "array" => "[\n{\"n\":0}\n]\n",
        "prose" => "one\ntwo\n",
        "pointer" => POINTER,
        "parquet" => "PAR1",
        "state" => r#"{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}"#,
        "indices" => r#"{"_data_files": [], "_indices_data_files": [{"filename": "i.arrow"}]}"#,
        "cut" => r#"{"shards": [{"raw_da"#,
        "dict" => r#"{"splits": ["fit", "holdout"]}"#,
        "mosaic" => {
            r#"{"shards": [
            {"raw_data": {"basename": "2/shard.0.mds", "bytes": 900}, "zip_data": {"basename": "2/shard.0.mds.zstd", "bytes": 500}},
            {"raw_data": {"basename": "10/shard.0.mds", "bytes": 900}, "zip_data": null}]}"#
        }
        "xsv" => r#"{"shards": [{"format": "csv", "raw_data": {"basename": "shard.0.csv"}}]}"#,
        "litdata" => r#"{"chunks": [{"filename": "chunk-0-0.bin"}], "config": {}}"#,
        "card" => {
            "\u{feff}---\r\nlicense: mit\r\nconfigs:\r\n- config_name: default\r\n  data_files:\r\n  - split: fit\r\n    path: [\"./a/*\", b/1.*]\r\n  - split: 2019\r\n    path: b/2.parquet\r\ntags: []\r\n---\r\n# Title\r\n"
        }
        "configs" => {
            "---\nconfigs:\n- config_name: en\n  data_files: en/*\n- config_name: fr\n  data_dir: fr\n---\n"
        }
        "default" => {
            "---\nconfigs:\n- config_name: en\n  data_files: en/*\n- config_name: fr\n  data_files: fr/**.parquet\n  default: true\n---\n"
        }
        "field" => "---\nconfigs:\n- data_files: '*.jsonl'\n  field: data\n---\n",
        "broken" => "---\nconfigs:\n- data_files: [\n---\n",
        "early" => "---\nconfigs:\n- en\n- fr\n---\n",
        _ => panic!("{name}"),
    }
}

fn decide(listing: &str, asked: &str) -> Result<Decided> {
    let (mut request, mut include) = (FolderRequest::default(), None);
    for word in asked.split_whitespace() {
        match word.split_once('=').unwrap_or((word, "")) {
            ("split", name) => request.split = Some(name.into()),
            ("include", start) => include = Some(start),
            ("cut", _) => request.sequence_length = Some(8),
            ("warm", _) => request.purpose = Intent::Warming,
            ("everything", _) => request.purpose = Intent::Everything,
            ("braces", _) => request.named = true,
            ("keys", _) => request.keyed = true,
            (format, _) => request.format = Some(format.parse().unwrap()),
        }
    }
    fuzz::decide(&files(listing), &request, include)
}

/// An outcome is a format and the keys in order, where `*` is all, or `!` and words of the error.
#[track_caller]
fn check(table: &[(&str, &str, &str)]) {
    let mut wrong = Vec::new();
    for &(listing, asked, outcome) in table {
        let decided = decide(listing, asked).map_err(|error| error.to_string());
        let decided = decided.map(|it| (it.plan.format.name(), it.keys));
        let is_right = match (outcome.split_once(' ').unwrap(), &decided) {
            (("!", words), Err(error)) => words.split('…').all(|part| error.contains(part)),
            ((format, "*"), Ok((read, keys))) => {
                format == *read && keys.len() == files(listing).len()
            }
            ((format, patterns), Ok((read, keys))) => {
                let expected = patterns.split(' ').flat_map(|it| expand_braces(it).unwrap());
                format == *read && expected.eq(keys.iter().cloned())
            }
            _ => false,
        };
        wrong
            .extend((!is_right).then(|| format!("{listing} | {asked} | {outcome}\n  {decided:?}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_name_is_told_through_its_compression_and_its_shard_number() {
    for (key, expected) in [
        ("a/00.TAR.gz", Role::Shard(Format::WebDataset)),
        ("t.tfrecord-00000-of-00008", Role::Shard(Format::TfRecord)),
        ("shard.00000.mds.zstd", Role::Shard(Format::Mds)),
        ("c4.00000-of-01024.json.gz", Role::Shard(Format::JsonLines)),
        ("licenses-00.parquet", Role::Shard(Format::Parquet)),
        ("a.tsv.xz", Role::Shard(Format::Csv)),
        ("README", Role::Side),
        ("t/cache-0123456789abcdef.arrow", Role::Side),
        ("00.tar.idx", Role::Side),
        ("scan.nii.gz", Role::Sample),
        ("v1.0/train-00000-of-01024", Role::Unknown),
    ] {
        assert_eq!(role(key), expected, "{key}");
    }
}

#[test]
#[rustfmt::skip]
fn zip_archives_are_opened_unless_each_is_a_sample() {
    check(&[
        ("pets.zip", "", "zip *"),
        ("{train,val}2017.zip annotations.zip README.md", "", "zip annotations.zip {train,val}2017.zip"),
        ("{train,val}2017.zip", "split=val", "zip val2017.zip"),
        ("{a,b}.zip:2M labels.csv", "", "zip {a,b}.zip"),
        ("{000..099}.zip:40M", "", "zip *"),
        ("{000..099}.zip", "", "files *"),
        ("{000..099}.zip", "zip", "zip *"),
        ("{000..099}.jpg extra.zip", "", "files *"),
        ("pets.zip", "files", "files *"),
        ("pets.zip", "keys", "files *"),
    ]);
}

#[test]
#[rustfmt::skip]
fn shards_are_chosen_over_what_lies_beside_them() {
    check(&[
        ("{0..3}.tar:1M README.md {0..3}.json", "", "webdataset {0..3}.tar"),
        ("{0..3}.{tar,parquet} {0..3}_stats.json", "", "webdataset {0..3}.tar"),
        ("{0..3}.{tar,parquet}", "parquet", "parquet {0..3}.parquet"),
        ("train.jsonl:1M {a,b}.png", "", "jsonl train.jsonl"),
        ("train.csv:1M {a,b}.png vocab.txt", "", "csv train.csv"),
        ("metadata.parquet", "", "parquet *"),
        ("a.parquet metadata.parquet _stats/a.parquet _x=1/a.parquet", "", "parquet _x=1/a.parquet a.parquet"),
        ("documents/a.jsonl.gz attributes/toxic/a.jsonl.gz", "", "jsonl documents/a.jsonl.gz"),
        ("meta/{info.json,episodes/0.parquet,tasks.jsonl} data/chunk-0/0.parquet", "", "parquet data/chunk-0/0.parquet"),
        ("meta/info.json data/0.parquet videos/0.mp4", "", "! LeRobot…videos/0.mp4…data/*"),
        ("meta/info.json data/0.parquet videos/0.mp4", "include=data/", "parquet data/0.parquet"),
        ("a.tar:1M b.parquet:1M", "", "! webdataset (a.tar), parquet (b.parquet)"),
        ("train.parquet {train,test,dev}.csv:1M", "", "! several formats"),
        ("shard-{0..1}.tar:1M {0..99}.jpg", "", "! both ordinary files and webdataset"),
        ("x-{0..1}-of-2<parquet labels.txt:1", "", "parquet x-{0..1}-of-2"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_tree_of_files_opens_whole() {
    check(&[
        ("{cat,dog}/{0..2}.npy", "", "files *"),
        ("{cat,dog}/{0..2}.json<record", "", "files *"),
        ("{cat,dog}/{0..2}.csv", "", "files *"),
        ("{train,test}/{pos,neg}/{0..2}.txt<prose", "", "files *"),
        ("{0..2}.txt<prose", "", "files *"),
        ("train_{0..99}.txt<prose", "", "files *"),
        ("scans/{0..999}.bin", "", "files *"),
        ("{0..2}.jpg:10 metadata.jsonl", "", "files *"),
        ("{0..2}.jpg:10 train.csv README.md", "", "files *"),
        ("{0..99}.jpg original.tar:1M", "", "files *"),
        ("{0..99}.txt labels.jsonl", "", "files *"),
        ("{0..9}.{jpg,npy}", "", "files *"),
        ("{0..9}.{jpg,txt,json}", "", "files *"),
        ("{0..99}.jpg t/{0.parquet,_delta_log/0.json} a.mdb", "", "files *"),
        ("README.md", "", "files *"),
        ("{0..49}.jpg {0..49}.json<record all.json<lines", "", "files *"),
        ("{0..9}.wav:2M {0..9}.csv labels.csv", "", "files *"),
        ("{train,val}/{train,cat}/1.jpg", "split=validation", "files val/{cat,train}/1.jpg"),
        ("{a,b}/{0..9}.npy", "include=a/", "! arrays such as"),
        ("{train,test}_1.jpg", "split=test", "files test_1.jpg"),
    ]);
}

#[test]
#[rustfmt::skip]
fn hidden_folders_and_bookkeeping_are_left_out() {
    let clone = "cat/1.jpg .git/{HEAD,objects/a} cat/.ipynb_checkpoints/1.jpg __MACOSX/1.jpg @eaDir/1.jpg";
    check(&[
        (clone, "", "files cat/1.jpg"),
        (clone, "files", "files cat/1.jpg"),
        (clone, "files everything", "files *"),
        (clone, "keys", "files *"),
        ("a.parquet .cache/a.parquet _temporary/0/b.parquet .old/_delta_log/0.json", "", "parquet a.parquet"),
        (".a.tar .b.tar", "keys", "webdataset *"),
        (".git/HEAD", "", "! no samples…hidden"),
    ]);
}

#[test]
fn no_count_flips_the_format() {
    for last in [1, 15, 16, 63, 64, 65, 999] {
        for (names, outcome) in [
            ("{0..N}.npy", if last < 16 { "npy *" } else { "! arrays such as…Npy…Files" }),
            ("{0..N}.csv", if last < 16 { "csv *" } else { "! tables such as…Csv…Files" }),
            ("shard-{0..N}.npy", "npy *"),
            ("part-{0..N}.csv", "csv *"),
            ("{a,b}/{0..N}.npy", "files *"),
            ("{0..N}.npy:500M", "npy *"),
            ("{0..N}.bin", "files *"),
            ("shard_{0..N}.bin", "! may be tokens"),
            ("{0..N}.json<lines", "jsonl *"),
        ] {
            check(&[(&names.replace('N', &last.to_string()), "", outcome)]);
        }
    }
}

#[test]
#[rustfmt::skip]
fn text_is_never_one_sample_in_silence() {
    check(&[
        ("train.csv", "", "csv *"),
        ("iris.tsv.gz README.md", "", "csv iris.tsv.gz"),
        ("label={a,b}/x.csv", "", "csv *"),
        ("train.csv logo.png", "", "! both ordinary files and csv"),
        ("part-00000-7e1a-c000.csv", "", "! Spark…Format::Csv"),
        ("train.txt", "", "! Format::Text…Format::Files"),
        ("poems.txt<prose", "", "! Format::Text…Format::Files"),
        ("wiki_{0..9}.txt:8M", "", "! Format::Text…Format::Files"),
        ("wiki.{train,test}.raw<prose", "", "! Format::Text…Format::Files"),
        ("train.json<lines", "", "jsonl *"),
        ("{a,b}.json<lines c.json<record config.json<settings", "", "jsonl {a,b,c}.json"),
        ("train.json<lines test.jsonl:1", "split=all", "jsonl *"),
        ("a.json<array b.jsonl:1", "", "jsonl *"),
        ("part-{0,1}.json<record", "", "jsonl *"),
        ("{0..49}.json<settings all.json<lines", "", "! JSON documents, and all.json"),
        ("{train,test}.jsonl {a,b}.png:9K", "", "! both ordinary files and jsonl"),
        ("a.jsonl b.json<lines config.json<settings", "", "jsonl a.jsonl b.json"),
        ("train.json<array", "", "! one document…Format::Files"),
        ("rows.json<array", "", "! one document"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_named_format_takes_no_strays() {
    check(&[
        ("a.jsonl notes.txt logo.png a.tar index.json Makefile", "jsonl", "jsonl a.jsonl"),
        ("{a,b}.json<record", "jsonl", "jsonl *"),
        ("a.txt LICENSE.txt a.png load.py", "text", "text a.txt"),
        ("{a,b}.jsonl logo.png:10", "text", "text {a,b}.jsonl"),
        ("x-{0..1} Makefile:10 a.png:10", "tfrecord", "tfrecord x-{0..1}"),
        ("{a,b}.bin stats.csv", "tfrecord", "tfrecord {a,b}.bin"),
        ("part-0.{npy,csv.gz}", "tokens", "tokens part-0.npy"),
        ("part-0.{npy,csv.gz}", "cut", "tokens part-0.npy"),
        ("a.{bin,idx} a_doc_idx.npy meta.pkl", "cut", "tokens a.bin"),
        ("a.{bin,idx}", "", "tokens a.bin"),
        ("0.{ds,ds.index,ds.metadata}", "", "tokens 0.ds"),
        ("{data0,data1,tokenizer}.bin", "cut", "tokens data{0,1}.bin"),
        ("a.{bin,idx} a_train_indexmap_8ns_doc_idx.npy", "", "tokens a.bin"),
        ("a.{bin,idx} b.idx", "", "! b.bin is missing"),
        ("part-0.{npy,csv.gz}", "", "npy part-0.npy"),
        ("{train,val}.bin input.txt:9K prepare.py", "", "! may be tokens"),
        ("license_plates.txt LICENSE_DATA.txt", "text", "text license_plates.txt"),
        ("a.jsonl b.log", "jsonl keys", "jsonl *"),
        ("{a.png,b}", "jsonl braces", "jsonl *"),
    ]);
}

#[test]
#[rustfmt::skip]
fn splits_are_not_mixed() {
    let hub = "data/{train,test}-00000-of-00001.parquet";
    let chat = "data/{train_sft,train_gen,test_sft}-00000-of-00001-a1b2.parquet";
    let saved = "{fit,holdout,old}/0.arrow dataset_dict.json<dict";
    check(&[
        (hub, "", "! splits test, train….split()….split(\"all\")"),
        (hub, "parquet", "! splits test, train"),
        (hub, "include=data/", "! splits test, train"),
        (hub, "split=Train", "parquet data/train-00000-of-00001.parquet"),
        (hub, "include=data/train", "parquet data/train-00000-of-00001.parquet"),
        (hub, "split=all", "parquet *"),
        (hub, "warm", "parquet *"),
        (hub, "braces", "parquet *"),
        (hub, "split=dev", "! no split \"dev\"; it has test, train"),
        (chat, "split=train_gen", "parquet data/train_gen-00000-of-00001-a1b2.parquet"),
        (chat, "split=train", "! it has test_sft, train_gen, train_sft"),
        ("data/{en,de}-00000-of-00001.parquet", "", "! splits de, en"),
        ("{train,val}/0.tar", "split=validation", "webdataset val/0.tar"),
        ("{train,val}2017/0.tar", "", "! splits train, val"),
        ("{en,de}/c4-train.0.jsonl", "", "jsonl *"),
        ("c4-{train,validation}.00000-of-00001.json.gz", "split=train", "jsonl c4-train.00000-of-00001.json.gz"),
        ("test_set/{train,dev,test}.jsonl", "split=test", "jsonl test_set/test.jsonl"),
        ("split={a,b}/0.parquet", "split=b", "parquet split=b/0.parquet"),
        ("{train,val}.bin", "cut", "! splits train, val"),
        ("{data,test}.jsonl", "", "! split test, and files of none such as data.jsonl"),
        ("{contest,latest,trainer}.jsonl", "", "jsonl *"),
        ("a.jsonl", "split=train", "! has no splits"),
        ("stl-{train,unlabelled}.tfrecord-00000-of-00001 dataset_info.json", "", "! splits train, unlabelled"),
        ("{1.0.0,2.0.0}/{x-train.tfrecord-00000-of-00001,dataset_info.json}", "", "! 1.0.0/, 2.0.0/"),
        (saved, "", "! splits fit, holdout;"),
        ("holdout/0.arrow dataset_dict.json<dict", "", "! lacks the split fit"),
        ("x/{a,b}/0.arrow x/dataset_dict.json", "", "! splits a, b"),
        ("{train,test}Data.jsonl", "", "! splits test, train"),
        ("{dev_tools,web}/{train,test}.jsonl", "split=train", "jsonl {dev_tools,web}/train.jsonl"),
        (saved, "split=all", "arrow {fit,holdout}/0.arrow"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_dataset_card_decides() {
    let card = "README.md<card a/0.parquet b/{1,2,3}.parquet raw/0.jsonl";
    check(&[
        (card, "", "! splits 2019, fit"),
        (card, "split=fit", "parquet a/0.parquet b/1.parquet"),
        (card, "split=all", "parquet a/0.parquet b/{1,2}.parquet"),
        (card, "jsonl", "jsonl raw/0.jsonl"),
        ("README.md<configs {en,fr}/0.parquet", "", "! it holds en, fr;….include()"),
        ("README.md<configs {en,fr}/0.parquet", "warm", "parquet {en,fr}/0.parquet"),
        ("README.md<configs {en,fr}/{train,test}.parquet", "include=fr/ split=test", "parquet fr/test.parquet"),
        ("README.md<configs en/a.txt", "", "text en/a.txt"),
        ("README.md<configs {en,fr}/0.jpg", "", "files *"),
        ("README.md<default {en,fr,fr/x}/0.parquet", "", "parquet fr/0.parquet fr/x/0.parquet"),
        ("README.md<default en/0.parquet", "", "! not its default, fr"),
        ("README.md<card b/2.parquet", "", "! lacks the split fit"),
        ("README.md<card b/2.parquet", "split=2019", "parquet b/2.parquet"),
        ("README.md<card a/0.jsonl {a,b,c}.png:9K", "split=fit", "jsonl a/0.jsonl"),
        ("README.md<filters a.parquet", "", "! sets filters"),
        (".huggingface.yaml<listed {a,b,c}.jsonl", "", "jsonl {b,a}.jsonl"),
        (".huggingface.yaml<listed a.jsonl", "", "! b.jsonl is missing"),
        ("README.md<field a.jsonl", "", "! sets field….exclude()"),
        ("README.md<broken a.jsonl", "", "! configs cannot be read"),
        ("README.md<early a.jsonl", "", "jsonl a.jsonl"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_writers_list_decides() {
    check(&[
        ("state.json<state data-00000-of-00001.arrow data-00001-of-00002.arrow", "", "arrow data-00000-of-00001.arrow"),
        ("state.json<state data-00000-of-00001.arrow data-00001-of-00002.arrow", "include=data", "arrow data-00000-of-00001.arrow"),
        ("state.json<state data-00001-of-00002.arrow", "", "! data-00000-of-00001.arrow is missing"),
        ("state.json<indices a.arrow", "", "! selection of rows"),
        ("index.json<mosaic {2,3,10}/shard.0.mds 2/shard.0.mds.zstd:500 2/index.json<cut", "", "mds {2,10}/shard.0.mds"),
        ("index.json<mosaic 2/shard.0.mds:9 2/shard.0.mds.zstd:500 10/shard.0.mds", "", "mds 2/shard.0.mds.zstd 10/shard.0.mds"),
        ("index.json<mosaic 2/shard.0.mds", "", "! 10/shard.0.mds is missing"),
        ("index.json<mosaic 2/shard.0.mds", "include=2/", "mds 2/shard.0.mds"),
        ("index.json<mosaic {2,10}/shard.0.mds:800", "", "! cut short at byte 800"),
        ("index.json<cut shard.0.mds", "", "! index.json, which is cut short"),
        ("index.json<lines shard.0.mds", "", "mds shard.0.mds"),
        ("index.json<xsv shard.0.csv", "", "! Mosaic"),
        ("index.json<litdata chunk-0-0.bin", "", "! LitData"),
        ("index.json<litdata chunk-0-0.bin", "tokens", "! LitData"),
    ]);
}

#[test]
#[rustfmt::skip]
fn numbered_shards_must_all_be_there_once() {
    check(&[
        ("t-{00000,00002}-of-00003.parquet", "", "! shard 00001 of 3: t-00001-of-00003.parquet"),
        ("t-{00000,00002}-of-00003.parquet", "include=t", "parquet *"),
        ("t-{00000..00001}-of-00003.parquet", "", "! shard 00002 of 3"),
        ("t-{1..3}-of-3.tar", "", "webdataset *"),
        ("t-{0..3}-of-3.tar", "", "webdataset *"),
        ("t-{1,3}-of-3.tar", "", "! shard 2 of 3"),
        ("t-0-of-18446744073709551615.tar", "", "! shard 1 of"),
        ("t-0-of-1.tar t-{0..1}-of-2.tar", "", "! two writings"),
        ("t-0-of-1-{a1,b2}.parquet", "", "! two writings"),
        ("train-0-of-1.tar test-0-of-2.tar", "split=train", "webdataset train-0-of-1.tar"),
        ("a.jsonl{,.gz}", "", "! both a.jsonl and a.jsonl.gz….include()"),
        ("shard.0.mds{,.zstd}", "mds", "! the same samples twice"),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_has_a_log_or_cannot_be_read_is_refused_by_name() {
    let delta = "part-{0,1}.parquet _delta_log/{0.json,1.checkpoint.parquet}";
    check(&[
        (delta, "", "! is a Delta table…\"_delta_log/*\" with .exclude()"),
        (delta, "parquet include=part", "! Delta"),
        ("part-{0,1}.parquet", "keys", "parquet *"),
        (delta, "files", "files *"),
        ("a/0.parquet b/{0.parquet,_delta_log/0.json} c/{0..9}.parquet", "", "! holds a Delta table in b/"),
        ("data/0.parquet metadata/{v1.metadata.json,{0..9}.avro}", "", "! Iceberg"),
        ("0.parquet .hoodie/hoodie.properties", "", "! Hudi"),
        ("bucket-0/0.parquet schema/schema-0", "", "! Paimon"),
        ("0.parquet _spark_metadata/0", "", "! Spark stream"),
        ("part-0-tid-{1,2}-x.parquet _committed_{1,2}", "", "! Databricks"),
        ("part-0-tid-1-x.parquet _started_1", "", "! Databricks"),
        ("part-{0,1}-tid-1-x.parquet _{started,committed}_1", "", "parquet part-{0,1}-tid-1-x.parquet"),
        ("x/{.zarray,0.0,0.1}", "", "! Zarr"),
        ("refs/main blobs/a snapshots/1/0.parquet", "", "! snapshots"),
        ("0.tar .nv-meta/split.yaml", "", "! Energon"),
        ("{data,lock}.mdb", "", "! LMDB…Format::Files"),
        ("x-train.array_record-00000-of-00001 features.json", "", "! ArrayRecord"),
        ("part-{0,1}.snappy.orc", "", "! ORC"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_file_that_stands_for_another_is_not_data() {
    check(&[
        (".gitattributes {0..9}.jpg<pointer", "", "! 0.jpg, which is a Git LFS pointer…git lfs pull"),
        (".gitattributes {0..9}.jpg:130", "", "files {0..9}.jpg"),
        ("train.json<pointer", "", "! Git LFS"),
        ("0.tar 1.tar.dvc", "", "! dvc pull"),
        ("images.dvc images/0.jpg", "", "files images/0.jpg"),
        ("0.tar 1.tar.crdownload", "", "! stands for 1.tar"),
        ("0.tar{,.aria2}", "", "! stands for 0.tar"),
        ("0.jpg{,.part}", "", "files 0.jpg"),
        ("a.jsonl b.jsonl.1a2b3c4d.partial", "", "! stands for b.jsonl"),
        ("a.jsonl b.jsonl.1A2b3C4d", "", "! stands for b.jsonl"),
        ("gear.part", "", "files *"),
    ]);
}

#[test]
fn the_requests_do_not_grow_with_the_shards() {
    for (listing, most) in [
        ("{0..999}.tar", 0),
        ("README.md<default fr/{0..999}.parquet", 1),
        ("{0..999}/state.json<state {0..999}/data-00000-of-00001.arrow", 0),
        ("{0..999}.json<lines {a,b,c,d,e,f}{0..9}.json<lines", 4),
        ("{a,b}/{0..999}.json<record", 1),
        ("index.json<mosaic {0..999}/index.json<cut {0..999}/shard.0.mds", 1),
    ] {
        assert!(decide(listing, "").unwrap().requests <= most, "{listing}");
    }
}

#[test]
fn partitions_have_one_type_and_yield_to_a_shards_own_columns() {
    let keys =
        ["n=1/s=a%2Fb/0.parquet", "n=__HIVE_DEFAULT_PARTITION__/s=7/0.parquet", "n=-2/0.parquet"];
    let all = partitions::of(Format::Parquet, keys.into_iter());
    let row = |key, columns: Option<&[String]>, own: &str| {
        let mut fields = vec![(own.to_owned(), Value::Bool(true))];
        partitions::add(&all, columns, key, &mut fields);
        Value::Struct(fields).to_json()
    };
    assert_eq!(row(keys[0], None, "x"), r#"{"x":true,"n":1,"s":"a/b"}"#);
    assert_eq!(row(keys[1], None, "x"), r#"{"x":true,"n":null,"s":"7"}"#);
    assert_eq!(row(keys[2], None, "n"), r#"{"n":true,"s":null}"#);
    assert_eq!(row(keys[0], Some(&["s".into(), "x".into()]), "x"), r#"{"s":"a/b","x":true}"#);
    assert_eq!(partitions::of(Format::WebDataset, keys.into_iter()), []);
}

#[test]
fn the_seeds_of_folders_pass() {
    let seed = |(asked, listing): (&str, &str)| {
        let mut files = Vec::from_iter(files(listing));
        files.sort();
        files.into_iter().fold(asked.as_bytes().to_vec(), |seed, (key, (size, mut content))| {
            content.resize(size as usize, b'x');
            [&seed[..], b"\x0c", key.as_bytes(), b"\n", &content].concat()
        })
    };
    let seeds = [
        (" fit", "README.md<card a/0.parquet:1 b/{1,2}.parquet:1"),
        ("", "index.json<mosaic {2,10}/shard.0.mds"),
        (
            "arrow fit",
            "dataset_dict.json<dict fit/state.json<state fit/data-00000-of-00001.arrow:1",
        ),
        (" train", "data/{train,test}-0-of-1.json<lines .git/HEAD:1"),
        ("", "meta/info.json:1 data/n=1/s=a%20b/0.parquet:1"),
    ];
    crate::fuzz::seeds::try_seeds("folder", seeds.map(seed), |seed| {
        assert!(fuzz::folder(seed) > 0)
    });
}
