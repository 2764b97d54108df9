//! Timestamps that the `parquet` crate would not read as they were written.
//!
//! Parquet itself knows only UTC, so writers keep the zone in an Arrow schema in the footer. The
//! crate ignores it where the stored unit is not the original one, as for seconds, which Parquet
//! lacks. pyarrow restores it there too.
//!
//! Times of 96 bits are read as nanoseconds, which wrap outside the years 1677 to 2262. Spark
//! counts microseconds, so those are taken unless the Arrow schema says nanoseconds.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, Schema, TimeUnit};
use base64::{Engine, engine::general_purpose::STANDARD};
use parquet::{
    arrow::{
        ARROW_SCHEMA_META_KEY,
        arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions},
    },
    basic::Type,
};

use super::child_fields;

/// `metadata` with its timestamps as they were written, if that changes any.
pub(super) fn restored(metadata: &ArrowReaderMetadata) -> Option<ArrowReaderMetadata> {
    let (read, original) = (metadata.schema().fields(), original(metadata));
    let original: Vec<_> = original.iter().flat_map(Schema::fields).collect();
    let mut leaves = metadata.parquet_schema().columns().iter().map(|leaf| leaf.physical_type());
    let restored =
        Some(fields(read, &original, &mut leaves)).filter(|restored| restored != read)?;
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(restored)));
    ArrowReaderMetadata::try_new(metadata.metadata().clone(), options).ok()
}

fn original(metadata: &ArrowReaderMetadata) -> Option<Schema> {
    let pairs = metadata.metadata().file_metadata().key_value_metadata()?;
    let pair = pairs.iter().rfind(|pair| pair.key == ARROW_SCHEMA_META_KEY)?;
    let bytes = STANDARD.decode(pair.value.as_ref()?).ok()?;
    let message = bytes.strip_prefix(&[0xff; 4]).and_then(|rest| rest.get(4..)).unwrap_or(&bytes);
    let original = arrow_ipc::root_as_message(message).ok()?.header_as_schema()?;
    arrow_ipc::convert::try_fb_to_schema(original).ok()
}

/// How each of the columns that are yet to come is stored.
type Leaves<'a> = &'a mut dyn Iterator<Item = Type>;

fn fields(read: &Fields, original: &[&FieldRef], leaves: Leaves) -> Fields {
    let original = |nth: usize| original.get(nth).copied().filter(|_| read.len() == original.len());
    read.iter().enumerate().map(|(nth, read)| field(read, original(nth), leaves)).collect()
}

fn field(read: &FieldRef, original: Option<&FieldRef>, leaves: Leaves) -> FieldRef {
    use DataType::*;
    let original = original.map(|field| field.data_type());
    let inner = original.map(child_fields).unwrap_or_default();
    let mut item = |read| field(read, inner.first().copied(), leaves);
    let restored = match read.data_type() {
        Struct(read) => Struct(fields(read, &inner, leaves)),
        List(read) => List(item(read)),
        LargeList(read) => LargeList(item(read)),
        ListView(read) => ListView(item(read)),
        LargeListView(read) => LargeListView(item(read)),
        FixedSizeList(read, len) => FixedSizeList(item(read), *len),
        Map(read, sorted) => Map(item(read), *sorted),
        leaf => match (leaf, leaves.next() == Some(Type::INT96), original) {
            (Timestamp(..), true, Some(original @ Timestamp(..))) => original.clone(),
            (Timestamp(_, zone), true, _) => Timestamp(TimeUnit::Microsecond, zone.clone()),
            (Timestamp(unit, Some(_)), _, Some(Timestamp(_, zone @ Some(_)))) => {
                Timestamp(*unit, zone.clone())
            }
            _ => return read.clone(),
        },
    };
    Arc::new(read.as_ref().clone().with_data_type(restored))
}
