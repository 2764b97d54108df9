//! Time zones that the `parquet` crate drops.
//!
//! Parquet itself knows only UTC, so writers keep the zone in an Arrow schema in the footer. The
//! crate ignores it where the stored unit is not the original one, as for seconds, which Parquet
//! lacks. pyarrow restores it there too.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, Schema};
use base64::{Engine, engine::general_purpose::STANDARD};
use parquet::arrow::{
    ARROW_SCHEMA_META_KEY,
    arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions},
};

/// `metadata` with its timestamps in their original zones, if that changes any.
pub(super) fn restored(metadata: &ArrowReaderMetadata) -> Option<ArrowReaderMetadata> {
    let pairs = metadata.metadata().file_metadata().key_value_metadata()?;
    let pair = pairs.iter().rfind(|pair| pair.key == ARROW_SCHEMA_META_KEY)?;
    let bytes = STANDARD.decode(pair.value.as_ref()?).ok()?;
    let message = bytes.strip_prefix(&[0xff; 4]).and_then(|rest| rest.get(4..)).unwrap_or(&bytes);
    let original = arrow_ipc::root_as_message(message).ok()?.header_as_schema()?;
    let original = arrow_ipc::convert::try_fb_to_schema(original).ok()?;

    let read = metadata.schema().fields();
    let zoned = Some(fields(read, original.fields())).filter(|zoned| zoned != read)?;
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(zoned)));
    ArrowReaderMetadata::try_new(metadata.metadata().clone(), options).ok()
}

fn fields(read: &Fields, original: &Fields) -> Fields {
    if read.len() != original.len() {
        return read.clone();
    }
    read.iter().zip(original).map(|(read, original)| field(read, original)).collect()
}

fn field(read: &FieldRef, original: &FieldRef) -> FieldRef {
    use DataType::{FixedSizeList, LargeList, List, Map, Struct, Timestamp};
    let zoned = match (read.data_type(), original.data_type()) {
        (Timestamp(unit, Some(_)), Timestamp(_, zone @ Some(_))) => Timestamp(*unit, zone.clone()),
        (Struct(read), Struct(original)) => Struct(fields(read, original)),
        (List(read), List(original)) => List(field(read, original)),
        (LargeList(read), LargeList(original)) => LargeList(field(read, original)),
        (FixedSizeList(read, len), FixedSizeList(original, _)) => {
            FixedSizeList(field(read, original), *len)
        }
        (Map(read, sorted), Map(original, _)) => Map(field(read, original), *sorted),
        _ => return read.clone(),
    };
    Arc::new(read.as_ref().clone().with_data_type(zoned))
}
