//! What the bytes of an MDS column mean.

use bytes::{Buf, Bytes};

use super::dtype::{ArrayType, dtype_named};
use crate::format::{stored::value_codec::MAX_VALUES, value::Value};

pub(super) enum Encoding {
    /// Also encoded images, pickles, and encodings that users have added to their writer.
    Bytes,
    Text,
    Json,
    Int,
    IntAsText,
    FloatAsText,
    DecimalAsText,
    /// What the encoding's name leaves open comes before the elements.
    Array {
        dtype: Option<&'static str>,
        shape: Option<Vec<u64>>,
    },
    Pixels,
    /// After `unused` bytes: a count, that many sizes, and the items.
    List {
        unused: usize,
        item: Box<Encoding>,
    },
}

impl Encoding {
    pub(super) fn named(name: &str) -> Self {
        let list = |unused, item| Self::List { unused, item: Box::new(item) };
        let mut parts = name.split(':');
        match parts.next().unwrap_or_default() {
            "str" => Self::Text,
            "json" => Self::Json,
            "int" => Self::Int,
            "str_int" => Self::IntAsText,
            "str_float" => Self::FloatAsText,
            "str_decimal" => Self::DecimalAsText,
            "pil" => Self::Pixels,
            "list[pil]" => list(4, Self::Pixels),
            "list[jpeg]" | "list[png]" => list(4, Self::Bytes),
            "jpeg_array" | "jpegarray" => list(0, Self::Bytes),
            "ndarray" => {
                let dtype = parts.next().filter(|name| !name.is_empty()).map(dtype_named);
                let shape = parts
                    .next()
                    .map(|axes| axes.split(',').map(|axis| axis.trim().parse().ok()).collect());
                match (dtype, &shape) {
                    (Some(None), _) | (_, Some(None)) => Self::Bytes,
                    _ => Self::Array { dtype: dtype.flatten(), shape: shape.flatten() },
                }
            }
            other => match dtype_named(other) {
                None => Self::Bytes,
                dtype => Self::Array { dtype, shape: Some(Vec::new()) },
            },
        }
    }

    pub(super) fn decode(&self, mut data: Bytes) -> Option<Value> {
        let text = |data: Bytes| String::from_utf8(data.into()).ok();
        match self {
            Self::Bytes => Some(Value::Bytes(data)),
            Self::Text => text(data).map(Value::Text),
            Self::Json => text(data).map(Value::Json),
            Self::Int => Some(Value::Int(i64::from_le_bytes(data[..].try_into().ok()?))),
            Self::IntAsText => {
                let text = text(data)?;
                let digits = text.strip_prefix('-').unwrap_or(&text);
                let whole = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
                whole.then(|| text.parse().map_or(Value::BigInt(text), Value::Int))
            }
            Self::FloatAsText => text(data)?.parse().ok().map(Value::Float),
            Self::DecimalAsText => text(data).map(Value::Decimal),
            Self::Array { dtype, shape } => {
                let dtype = dtype.map(str::to_owned).or_else(|| stored_dtype(&mut data))?;
                let shape = shape.clone().or_else(|| stored_shape(&mut data))?;
                ArrayType { dtype, shape }.filled(data)
            }
            Self::Pixels => pixels(data),
            Self::List { unused, item } => {
                take(&mut data, *unused)?;
                let count =
                    Some(data.try_get_u32_le().ok()? as usize).filter(|&n| n < MAX_VALUES)?;
                let sizes = take(&mut data, 4 * count)?;
                let sizes = sizes.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size));
                let items = sizes.map(|size| item.decode(take(&mut data, size as usize)?));
                items.collect::<Option<_>>().filter(|_| data.is_empty()).map(Value::List)
            }
        }
    }
}

fn take(data: &mut Bytes, len: usize) -> Option<Bytes> {
    (len <= data.len()).then(|| data.split_to(len))
}

/// One byte: the width in bits, plus 1 if signed or 2 if floating.
fn stored_dtype(data: &mut Bytes) -> Option<String> {
    let code = data.try_get_u8().ok()?;
    let kind = ["uint", "int", "float"].get(usize::from(code & 7))?;
    dtype_named(&format!("{kind}{}", code & !7)).map(str::to_owned)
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
