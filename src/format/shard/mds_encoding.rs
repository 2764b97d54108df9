//! What the bytes of an MDS column mean.

use bytes::{Buf, Bytes};

use super::dtype::{ArrayType, dtype_named};
use crate::format::{stored::value_codec::MAX_VALUES, value::Value};

/// `None` if `data` is not what the encoding of this name writes.
pub(super) fn decode(encoding: &str, mut data: Bytes) -> Option<Value> {
    let text = |data: Bytes| String::from_utf8(data.into()).ok();
    let mut parts = encoding.split(':');
    match parts.next()? {
        "str" => text(data).map(Value::Text),
        "json" => text(data).map(Value::Json),
        "int" => Some(Value::Int(i64::from_le_bytes(data[..].try_into().ok()?))),
        "str_int" => {
            let text = text(data)?;
            let digits = text.strip_prefix('-').unwrap_or(&text);
            let whole = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
            whole.then(|| text.parse().map_or(Value::BigInt(text), Value::Int))
        }
        "str_float" => text(data)?.parse().ok().map(Value::Float),
        "str_decimal" => text(data).map(Value::Decimal),
        "pil" => pixels(data),
        "list[pil]" => list(data, 4, "pil"),
        "list[jpeg]" | "list[png]" => list(data, 4, "bytes"),
        "jpeg_array" | "jpegarray" => list(data, 0, "bytes"),
        "ndarray" => {
            let dtype = parts.next().filter(|name| !name.is_empty()).map(dtype_named);
            let axes = |axes: &str| axes.split(',').map(|axis| axis.trim().parse().ok()).collect();
            let shape: Option<Option<Vec<u64>>> = parts.next().map(axes);
            if dtype == Some(None) || shape == Some(None) {
                return Some(Value::Bytes(data));
            }
            // What the encoding's name leaves open comes before the elements.
            let dtype = dtype.unwrap_or_else(|| stored_dtype(&mut data))?.to_owned();
            let shape = shape.unwrap_or_else(|| stored_shape(&mut data))?;
            ArrayType { dtype, shape }.filled(data)
        }
        other => match dtype_named(other) {
            Some(dtype) => ArrayType { dtype: dtype.to_owned(), shape: Vec::new() }.filled(data),
            // Also encoded images, pickles, and encodings that users have added to their writer.
            None => Some(Value::Bytes(data)),
        },
    }
}

/// After `unused` bytes: a count, that many sizes, and the items.
fn list(mut data: Bytes, unused: usize, encoding: &str) -> Option<Value> {
    take(&mut data, unused)?;
    let count = Some(data.try_get_u32_le().ok()? as usize).filter(|&n| n < MAX_VALUES)?;
    let sizes = take(&mut data, 4 * count)?;
    let sizes = sizes.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size));
    let items = sizes.map(|size| decode(encoding, take(&mut data, size as usize)?));
    items.collect::<Option<_>>().filter(|_| data.is_empty()).map(Value::List)
}

fn take(data: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= data.len()).then(|| data.split_to(len))
}

/// One byte: the width in bits, plus 1 if signed or 2 if floating.
fn stored_dtype(data: &mut Bytes) -> Option<&'static str> {
    let code = data.try_get_u8().ok()?;
    let kind = ["uint", "int", "float"].get(usize::from(code & 7))?;
    dtype_named(&format!("{kind}{}", code & !7))
}

/// One byte with the number of axes and, in its low two bits, their width; then the axes.
fn stored_shape(data: &mut Bytes) -> Option<Vec<u64>> {
    let code = data.try_get_u8().ok()?;
    (0..code >> 2).map(|_| data.try_get_uint_le(1 << (code & 3)).ok()).collect()
}

/// A raw Pillow image, as `numpy.asarray` would give it.
fn pixels(mut data: Bytes) -> Option<Value> {
    let mut number = || data.try_get_u32_le().ok().map(u64::from);
    let (width, height, mode_len) = (number()?, number()?, number()?);
    let (dtype, bands) = match &take(&mut data, mode_len as usize)?[..] {
        b"1" => {
            // Eight pixels a byte, and each line starts a new byte.
            let line = width.div_ceil(8);
            if line * height != data.len() as u64 {
                return None;
            }
            let bit = |at: u64| {
                data[(at / width * line + at % width / 8) as usize] >> (7 - at % width % 8) & 1
            };
            data = (0..width * height).map(bit).collect();
            ("|b1", 1)
        }
        b"I" => ("<i4", 1),
        b"F" => ("<f4", 1),
        b"I;16" | b"I;16L" | b"I;16N" => ("<u2", 1),
        b"I;16B" => (">u2", 1),
        _ => ("|u1", (data.len() as u64).checked_div(width * height).unwrap_or(1)),
    };
    let shape = if bands == 1 { vec![height, width] } else { vec![height, width, bands] };
    ArrayType { dtype: dtype.to_owned(), shape }.filled(data)
}
