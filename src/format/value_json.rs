//! Values as bytes, and as JSON text.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use chrono::{DateTime, NaiveDateTime};

use super::value::{TimeUnit, Value};

const SECOND: i128 = 1_000_000_000;

impl Value {
    /// Binary data, text and an array's elements as they are, and anything else as
    /// [`to_json`](Self::to_json) writes it.
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Bytes(data) | Self::Array { data, .. } => data.clone(),
            Self::Text(text) => text.clone().into(),
            other => other.to_json().into(),
        }
    }

    /// The length of [`to_bytes`](Self::to_bytes).
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Bytes(data) | Self::Array { data, .. } => data.len(),
            Self::Text(text) => text.len(),
            other => len(other, &mut String::new()),
        }
    }

    /// The value as JSON. Binary data becomes base64, an array of numbers nested lists, a map a
    /// list of pairs, a decimal a string, and dates, times and durations ISO 8601 strings. Floats
    /// that are not finite are spelt as Python's `json` does: `NaN`, `Infinity`, `-Infinity`.
    pub fn to_json(&self) -> String {
        let mut json = String::new();
        write(&mut json, self);
        json
    }
}

fn write(out: &mut String, value: &Value) {
    match value {
        Value::Null => out.push_str("null"),
        Value::Bool(value) => out.push_str(&value.to_string()),
        Value::Int(value) => out.push_str(&value.to_string()),
        Value::UInt(value) => out.push_str(&value.to_string()),
        Value::Float(value) => out.push_str(&match serde_json::Number::from_f64(*value) {
            Some(number) => number.to_string(),
            None => value.to_string().replace("inf", "Infinity"),
        }),
        Value::BigInt(json) | Value::Json(json) => out.push_str(json),
        Value::Decimal(text) | Value::Text(text) => string(out, text),
        Value::List(items) => joined(out, ['[', ']'], items, write),
        Value::Struct(fields) => joined(out, ['{', '}'], fields, |out, (name, value)| {
            string(out, name);
            out.push(':');
            write(out, value);
        }),
        Value::Map(pairs) => joined(out, ['[', ']'], pairs, |out, (key, value)| {
            joined(out, ['[', ']'], [key, value], write);
        }),
        Value::Date(days) => calendar(out, *days, 86_400 * SECOND, |at| at.date().to_string()),
        Value::Time(count) => calendar(out, *count, 1, |at| at.time().to_string()),
        Value::Timestamp { count, unit, zone } => {
            let utc = if zone.is_some() { "Z" } else { "" };
            let spell = |at: NaiveDateTime| format!("{}T{}{utc}", at.date(), at.time());
            calendar(out, *count, unit.nanoseconds().into(), spell);
        }
        Value::Duration { count, unit } => string(out, &duration(*count, *unit)),
        Value::Array { dtype, shape, data } if are_numbers(dtype, shape, data) => {
            array(out, dtype, shape, data);
        }
        Value::Bytes(data) | Value::Array { data, .. } => string(out, &STANDARD.encode(data)),
    }
}

/// The length of what [`write`] writes, without writing the images and the lists of tokens.
fn len(value: &Value, scratch: &mut String) -> usize {
    let digits = |number: u64| number.checked_ilog10().unwrap_or(0) as usize + 1;
    let punctuation = |items: usize| items.max(1) + 1;
    match value {
        Value::Int(number) => usize::from(*number < 0) + digits(number.unsigned_abs()),
        Value::UInt(number) => digits(*number),
        Value::Bytes(data) => data.len().div_ceil(3) * 4 + 2,
        Value::List(items) => {
            punctuation(items.len()) + items.iter().map(|item| len(item, scratch)).sum::<usize>()
        }
        Value::Struct(fields) => {
            let field = |(name, value): &(String, Value)| {
                scratch.clear();
                string(scratch, name);
                scratch.len() + 1 + len(value, scratch)
            };
            punctuation(fields.len()) + fields.iter().map(field).sum::<usize>()
        }
        other => {
            scratch.clear();
            write(scratch, other);
            scratch.len()
        }
    }
}

fn string(out: &mut String, text: &str) {
    out.push_str(&serde_json::to_string(text).unwrap_or_default());
}

fn joined<T>(
    out: &mut String,
    [open, close]: [char; 2],
    items: impl IntoIterator<Item = T>,
    mut each: impl FnMut(&mut String, T),
) {
    out.push(open);
    for (at, item) in items.into_iter().enumerate() {
        if at > 0 {
            out.push(',');
        }
        each(out, item);
    }
    out.push(close);
}

/// A moment beyond the calendar's range stays a bare count.
fn calendar(out: &mut String, count: i64, unit: i128, spell: impl Fn(NaiveDateTime) -> String) {
    let nanoseconds = i128::from(count) * unit;
    let moment = i64::try_from(nanoseconds.div_euclid(SECOND))
        .ok()
        .and_then(|whole| DateTime::from_timestamp(whole, nanoseconds.rem_euclid(SECOND) as u32));
    match moment {
        Some(moment) => string(out, &spell(moment.naive_utc())),
        None => out.push_str(&count.to_string()),
    }
}

fn duration(count: i64, unit: TimeUnit) -> String {
    let nanoseconds = i128::from(count).abs() * i128::from(unit.nanoseconds());
    let seconds = format!("{}.{:09}", nanoseconds / SECOND, nanoseconds % SECOND);
    let sign = if count < 0 { "-" } else { "" };
    format!("{sign}PT{}S", seconds.trim_end_matches('0').trim_end_matches('.'))
}

/// Whether JSON has a spelling for this type of element, and `data` fills the shape with them.
fn are_numbers(dtype: &str, shape: &[u64], data: &[u8]) -> bool {
    let size = match dtype.as_bytes() {
        [_, b'b', size @ b'1']
        | [_, b'i' | b'u', size @ (b'1' | b'2' | b'4' | b'8')]
        | [_, b'f', size @ (b'2' | b'4' | b'8')] => u64::from(size - b'0'),
        _ => return false,
    };
    shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis)) == Some(data.len() as u64)
}

fn number(dtype: &str, element: &[u8]) -> Value {
    let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
    let bits = match dtype.starts_with('>') {
        true => element.iter().fold(0, push),
        false => element.iter().rev().fold(0, push),
    };
    let unused = 64 - 8 * element.len();
    match (dtype.as_bytes()[1], element.len()) {
        (b'b', _) => Value::Bool(bits != 0),
        (b'u', _) => Value::UInt(bits),
        (b'i', _) => Value::Int((bits << unused) as i64 >> unused),
        (_, 2) => Value::Float(half::f16::from_bits(bits as u16).into()),
        (_, 4) => Value::Float(f32::from_bits(bits as u32).into()),
        _ => Value::Float(f64::from_bits(bits)),
    }
}

fn array(out: &mut String, dtype: &str, shape: &[u64], data: &[u8]) {
    match shape {
        [] => write(out, &number(dtype, data)),
        _ if data.is_empty() => out.push_str("[]"),
        [axis, inner @ ..] => {
            let rows = data.chunks(data.len() / *axis as usize);
            joined(out, ['[', ']'], rows, |out, row| array(out, dtype, inner, row));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(dtype: &str, shape: &[u64], data: &'static [u8]) -> Value {
        Value::Array { dtype: dtype.into(), shape: shape.into(), data: data.into() }
    }

    #[test]
    fn binary_text_and_arrays_are_raw_alone_and_json_when_nested() {
        let values = [
            Value::Bytes(b"\xff\0".as_slice().into()),
            Value::Text("a\"".into()),
            array(">i2", &[2, 1], b"\xff\xfe\0\x01"),
        ];
        let raw: Vec<_> = values.iter().map(Value::to_bytes).collect();
        assert_eq!(raw, [&b"\xff\0"[..], b"a\"", b"\xff\xfe\0\x01"]);
        assert_eq!(Value::List(values.into()).to_bytes(), r#"["/wA=","a\"",[[-2],[1]]]"#);
    }

    #[test]
    fn each_kind_has_its_spelling() {
        let (unit, zone) = (TimeUnit::Millisecond, Some("Asia/Tokyo".to_owned()));
        for (value, json) in [
            (Value::Float(1.0), "1.0"),
            (Value::Float(f64::NEG_INFINITY), "-Infinity"),
            (Value::Date(-1), r#""1969-12-31""#),
            (Value::Date(i64::MAX), "9223372036854775807"),
            (Value::Time(3_600_500_000_000), r#""01:00:00.500""#),
            (Value::Timestamp { count: -1, unit, zone }, r#""1969-12-31T23:59:59.999Z""#),
            (Value::Duration { count: -10_000, unit }, r#""-PT10S""#),
            (Value::Map(vec![(Value::Int(1), Value::Null)]), "[[1,null]]"),
            (Value::Struct(vec![("a".into(), Value::Json("[1]".into()))]), r#"{"a":[1]}"#),
            (array("<f2", &[], b"\0\xbe"), "-1.5"),
            (array("<u2", &[3], b"ab"), r#""YWI=""#),
        ] {
            assert_eq!(value.to_json(), json);
            let numbers = [0, 9, 10, -10, i64::MIN].map(Value::Int);
            let binary = [&b""[..], b"a", b"abc", b"abcd"].map(|data| Value::Bytes(data.into()));
            let nested = Value::Struct(vec![
                ("\"".into(), Value::List(vec![value, Value::List(Vec::new())])),
                ("n".into(), Value::List([&numbers[..], &binary, &[Value::UInt(100)]].concat())),
            ]);
            assert_eq!(nested.size(), nested.to_bytes().len());
        }
    }
}
