//! Arrow and Parquet.

use std::sync::Arc;

use arrow_array::{builder::*, types::*, *};
use arrow_ipc::{
    CompressionType,
    writer::{FileWriter, IpcWriteOptions, StreamWriter},
};
use arrow_schema::Field;
use parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties};

use super::*;

fn options(compression: Option<CompressionType>) -> IpcWriteOptions {
    IpcWriteOptions::default().try_with_compression(compression).unwrap()
}

fn arrow_stream(batches: &[RecordBatch], compression: Option<CompressionType>) -> Vec<u8> {
    let schema = batches[0].schema();
    let mut writer =
        StreamWriter::try_new_with_options(Vec::new(), &schema, options(compression)).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

fn arrow_file(batches: &[RecordBatch], compression: Option<CompressionType>) -> Vec<u8> {
    let schema = batches[0].schema();
    let mut writer =
        FileWriter::try_new_with_options(Vec::new(), &schema, options(compression)).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

fn parquet(batches: &[RecordBatch], compression: Compression) -> Vec<u8> {
    let properties = WriterProperties::builder().set_compression(compression).build();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batches[0].schema(), Some(properties)).unwrap();
    for batch in batches {
        writer.write(batch).unwrap();
        writer.flush().unwrap();
    }
    writer.into_inner().unwrap()
}

fn plain(batches: &[RecordBatch]) -> [(Format, Vec<u8>); 3] {
    [
        (Format::Arrow, arrow_stream(batches, None)),
        (Format::Arrow, arrow_file(batches, None)),
        (Format::Parquet, parquet(batches, Compression::UNCOMPRESSED)),
    ]
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

fn words(words: &[&str]) -> ArrayRef {
    Arc::new(DictionaryArray::<Int8Type>::from_iter(words.iter().copied()))
}

fn many_types() -> RecordBatch {
    let bytes: ArrayRef = Arc::new(BinaryArray::from(vec![Some(&b"png"[..]), None]));
    let image = StructArray::from(vec![(
        Arc::new(Field::new("bytes", bytes.data_type().clone(), true)),
        bytes,
    )]);
    let mut map = MapBuilder::new(None, StringBuilder::new(), UInt8Builder::new());
    map.keys().append_value("k");
    map.values().append_value(1);
    map.append(true).unwrap();
    map.append(false).unwrap();
    let ids = [Some(vec![Some(-1), None]), Some(vec![])];
    batch([
        ("image", Arc::new(image)),
        ("view", Arc::new(StringViewArray::from(vec!["longer than a view", ""]))),
        ("ids", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(ids))),
        ("map", Arc::new(map.finish())),
        ("label", words(&["cat", "dog"])),
        (
            "price",
            Arc::new(Decimal128Array::from(vec![-5, 1250]).with_precision_and_scale(9, 2).unwrap()),
        ),
        (
            "at",
            Arc::new(
                TimestampMillisecondArray::from(vec![Some(1), None]).with_timezone("Asia/Tokyo"),
            ),
        ),
    ])
}

#[test]
fn every_container_and_codec_gives_the_same_rows() {
    let rows = [
        r#"{"image":{"bytes":"cG5n"},"view":"longer than a view","ids":[-1,null],"map":[["k",1]],"label":"cat","price":"-0.05","at":"1970-01-01T00:00:00.001Z"}"#,
        r#"{"image":{"bytes":null},"view":"","ids":[],"map":null,"label":"dog","price":"12.50","at":null}"#,
    ];
    let batches = [many_types(), many_types().slice(0, 0), many_types()];
    let mut shards = Vec::from(plain(&batches));
    for codec in [CompressionType::LZ4_FRAME, CompressionType::ZSTD] {
        shards.extend(
            [arrow_stream, arrow_file].map(|write| (Format::Arrow, write(&batches, Some(codec)))),
        );
    }
    for codec in ["snappy", "gzip(6)", "zstd(1)", "lz4", "lz4_raw", "brotli(1)"] {
        shards.push((Format::Parquet, parquet(&batches, codec.parse().unwrap())));
    }
    for (format, shard) in shards {
        assert_eq!(super::super::magic::by_magic(&shard), Some(format));
        assert_eq!(json(read(format, &shard).unwrap()), rows.repeat(2));
    }
}

#[test]
fn any_columns_can_be_read_alone_and_in_the_order_asked_for() {
    for (format, shard) in plain(&[many_types()]) {
        let all = read(format, &shard).unwrap();
        for at in 1..all[0].len() {
            let reading = with_columns(format, &[&all[0][at].0, &all[0][at - 1].0]);
            let expected: Vec<_> =
                all.iter().map(|row| [row[at].clone(), row[at - 1].clone()]).collect();
            assert_eq!(read_as(&reading, &shard).unwrap(), expected);
        }
        assert_refused(read_as(&with_columns(format, &["x"]), &shard), "it has image, view, ids");
    }
}

fn heavy(bytes: usize) -> RecordBatch {
    batch([
        ("image", Arc::new(BinaryArray::from_iter_values([noise(bytes)]))),
        ("label", Arc::new(Int64Array::from(vec![7]))),
    ])
}

#[test]
fn only_metadata_and_the_chosen_columns_are_fetched() {
    let batches = vec![heavy(4 << 20); 3];
    for ((format, shard), requests) in plain(&batches).into_iter().zip([4, 5, 1]) {
        let reading = with_columns(format, &["label"]);
        let cost = cost_of_indexing(&reading, &shard);
        assert!(cost.0 == requests && cost.1 < 300_000 && cost.2 == 0, "{format}: {cost:?}");

        let store = Store::new(&shard);
        let (index, payloads) = fuzz::read_all(&reading, &store, Hint::Nothing).unwrap();
        assert_eq!(payloads.len(), 3);
        assert!(store.fetched.get() - cost.1 < 10_000, "{format}: {:?}", store.fetched);
        assert!(matches!(index.layout, Layout::Blocks(blocks) if blocks[0].stored_bytes < 1000));
    }
}

#[test]
fn a_block_of_all_columns_is_one_request_after_the_first() {
    for (format, shard) in plain(&vec![heavy(100_000); 3]) {
        let (reading, store) = (Reading::new(format), Store::new(&shard));
        fuzz::read_all(&reading, &store, Hint::Nothing).unwrap();
        assert_eq!(store.requests.get() - cost_of_indexing(&reading, &shard).0, 1 + 3);
    }
}

#[test]
fn a_stream_of_small_batches_is_read_once_and_kept() {
    let shard = arrow_stream(&vec![heavy(10_000); 50], None);
    assert_eq!(cost_of_indexing(&Reading::new(Format::Arrow), &shard), (2, shard.len() as u64, 50));
}

#[test]
fn each_batch_of_a_stream_sees_its_own_dictionary_in_any_order() {
    let batches = ["a", "b", "c"].map(|word| batch([("word", words(&[word]))]));
    let (reading, store) = (Reading::new(Format::Arrow), Store::new(&arrow_stream(&batches, None)));
    let index = index_shard(&reading, &store, Hint::Nothing, &mut |_, _| ()).unwrap();
    let Layout::Blocks(blocks) = index.layout else { panic!("{index:?}") };
    let (decoder, mut seen) = (Decoder::open(&reading, &index.detail).unwrap(), Vec::new());
    for at in [2, 0, 1, 1] {
        let mut emit = |_, payload| {
            seen.push(fields(Format::Arrow, &[], payload).unwrap()[0].1.to_bytes());
            true
        };
        decoder.decode_block(&blocks[at], &store, &mut emit).unwrap();
    }
    assert_eq!(seen, ["c", "a", "b", "b"]);
}

#[test]
fn damage_never_shortens_a_table() {
    let small = many_types().project(&[2, 4]).unwrap();
    let batches = [small.clone(), small];
    let compressed = (Format::Arrow, arrow_stream(&batches, Some(CompressionType::ZSTD)));
    for (format, shard) in plain(&batches).into_iter().chain([compressed]) {
        assert_cuts_are_noticed(format, &shard);
        assert_flips_lose_no_rows(format, &shard);
    }
}

#[test]
fn a_row_that_stands_for_endless_values_is_refused() {
    let item = Arc::new(Field::new("item", arrow_schema::DataType::Null, true));
    let nulls = FixedSizeListArray::new(item, 1 << 27, Arc::new(NullArray::new(1 << 27)), None);
    let shard = arrow_file(&[batch([("nulls", Arc::new(nulls))])], None);
    assert_refused(read(Format::Arrow, &shard), "a row has more than");
}

#[test]
fn the_seeds_of_the_columnar_formats_pass() {
    let few = batch([("n", Arc::new(Int64Array::from(vec![1, 2]))), ("label", words(&["a", "b"]))]);
    let (mut arrows, mut parquets) = (Vec::new(), Vec::new());
    for batches in [vec![few.clone(), few], vec![many_types()]] {
        for codec in [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)] {
            arrows.extend([arrow_stream, arrow_file].map(|write| write(&batches, codec)));
        }
        for codec in ["uncompressed", "snappy", "zstd(1)"] {
            parquets.push(parquet(&batches, codec.parse().unwrap()));
        }
    }
    seeds::try_seeds(Format::Arrow, arrows);
    seeds::try_seeds(Format::Parquet, parquets);
}
