//! Named values as the cache stores them: a name and a value, again and again to the end.
//!
//! A value is a tag byte and its parts. Numbers and lengths are LEB128, signed ones zigzag. It is
//! not `bincode`, so that binary fields come back as slices of the payload and depth is bounded.

use bytes::{Buf, Bytes};

use crate::format::value::{TimeUnit, Value};

/// Far deeper than any real schema, and far shallower than a thread's stack.
pub(crate) const MAX_DEPTH: usize = 64;
/// A null takes one byte stored and tens in memory, so a limit in bytes would not bound memory.
pub(crate) const MAX_VALUES: usize = 1 << 26;

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INT: u8 = 3;
const UINT: u8 = 4;
const BIG_INT: u8 = 5;
const FLOAT: u8 = 6;
/// A float that loses nothing in four bytes, as embeddings do not.
const NARROW_FLOAT: u8 = 7;
const DECIMAL: u8 = 8;
const TEXT: u8 = 9;
const JSON: u8 = 10;
const BYTES: u8 = 11;
const LIST: u8 = 12;
const STRUCT: u8 = 13;
const MAP: u8 = 14;
const DATE: u8 = 15;
const TIME: u8 = 16;
const TIMESTAMP: u8 = 17;
const ZONED_TIMESTAMP: u8 = 18;
const DURATION: u8 = 19;
const ARRAY: u8 = 20;

/// In the order of their declaration, which is their number in a payload.
const UNITS: [TimeUnit; 4] =
    [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond];

/// A payload being written.
pub(crate) struct PayloadWriter(Vec<u8>);

impl PayloadWriter {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub(crate) fn field(&mut self, name: &str, value: &Value) {
        self.bytes(name.as_bytes()).value(value);
    }

    pub(crate) fn finish(self) -> Bytes {
        self.0.into()
    }

    fn byte(&mut self, byte: u8) -> &mut Self {
        self.0.push(byte);
        self
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn number(&mut self, mut number: u64) -> &mut Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8)
    }

    fn signed(&mut self, number: i64) -> &mut Self {
        self.number((number << 1 ^ number >> 63) as u64)
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64).raw(bytes)
    }

    fn each<T>(
        &mut self,
        items: &[T],
        put: impl for<'a> Fn(&'a mut Self, &T) -> &'a mut Self,
    ) -> &mut Self {
        items.iter().fold(self.number(items.len() as u64), put)
    }

    fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Null => self.byte(NULL),
            Value::Bool(value) => self.byte(if *value { TRUE } else { FALSE }),
            Value::Int(value) => self.byte(INT).signed(*value),
            Value::UInt(value) => self.byte(UINT).number(*value),
            Value::BigInt(text) => self.byte(BIG_INT).bytes(text.as_bytes()),
            Value::Float(value) if f64::from(*value as f32) == *value => {
                self.byte(NARROW_FLOAT).raw(&(*value as f32).to_le_bytes())
            }
            Value::Float(value) => self.byte(FLOAT).raw(&value.to_le_bytes()),
            Value::Decimal(text) => self.byte(DECIMAL).bytes(text.as_bytes()),
            Value::Text(text) => self.byte(TEXT).bytes(text.as_bytes()),
            Value::Json(text) => self.byte(JSON).bytes(text.as_bytes()),
            Value::Bytes(data) => self.byte(BYTES).bytes(data),
            Value::List(items) => self.byte(LIST).each(items, Self::value),
            Value::Struct(fields) => self
                .byte(STRUCT)
                .each(fields, |out, (name, value)| out.bytes(name.as_bytes()).value(value)),
            Value::Map(pairs) => {
                self.byte(MAP).each(pairs, |out, (key, value)| out.value(key).value(value))
            }
            Value::Date(days) => self.byte(DATE).signed(*days),
            Value::Time(count) => self.byte(TIME).signed(*count),
            Value::Timestamp { count, unit, zone: None } => {
                self.byte(TIMESTAMP).signed(*count).byte(*unit as u8)
            }
            Value::Timestamp { count, unit, zone: Some(zone) } => {
                self.byte(ZONED_TIMESTAMP).signed(*count).byte(*unit as u8).bytes(zone.as_bytes())
            }
            Value::Duration { count, unit } => self.byte(DURATION).signed(*count).byte(*unit as u8),
            Value::Array { dtype, shape, data } => self
                .byte(ARRAY)
                .bytes(dtype.as_bytes())
                .each(shape, |out, axis| out.number(*axis))
                .bytes(data),
        }
    }
}

/// The fields of a payload, or `None` if it is not one.
pub(crate) fn decode(payload: &Bytes) -> Option<Vec<(String, Value)>> {
    let mut reader = PayloadReader { payload, rest: payload, values_left: MAX_VALUES };
    let mut fields = Vec::new();
    while !reader.rest.is_empty() {
        reader.values_left = reader.values_left.checked_sub(1)?;
        fields.push((reader.text()?, reader.value(0)?));
    }
    Some(fields)
}

struct PayloadReader<'a> {
    payload: &'a Bytes,
    rest: &'a [u8],
    values_left: usize,
}

impl<'a> PayloadReader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.rest.try_get_u8().ok()
    }

    fn number(&mut self) -> Option<u64> {
        leb128(&mut self.rest)
    }

    fn signed(&mut self) -> Option<i64> {
        self.number().map(unzigzag)
    }

    fn slice(&mut self) -> Option<&'a [u8]> {
        let len = usize::try_from(self.number()?).ok()?;
        self.rest.split_off(..len)
    }

    fn bytes(&mut self) -> Option<Bytes> {
        self.slice().map(|slice| self.payload.slice_ref(slice))
    }

    fn text(&mut self) -> Option<String> {
        str::from_utf8(self.slice()?).ok().map(str::to_owned)
    }

    fn unit(&mut self) -> Option<TimeUnit> {
        UNITS.get(usize::from(self.byte()?)).copied()
    }

    fn each<T>(&mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let len = usize::try_from(self.number()?).ok().filter(|&len| len <= self.rest.len())?;
        self.values_left = self.values_left.checked_sub(len)?;
        let mut items = Vec::with_capacity(len.min(1 << 16));
        for _ in 0..len {
            items.push(read(self)?);
        }
        Some(items)
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        let depth = depth + 1;
        Some(match self.byte()? {
            NULL => Value::Null,
            FALSE => Value::Bool(false),
            TRUE => Value::Bool(true),
            INT => Value::Int(self.signed()?),
            UINT => Value::UInt(self.number()?),
            BIG_INT => Value::BigInt(self.text()?),
            FLOAT => Value::Float(self.rest.try_get_f64_le().ok()?),
            NARROW_FLOAT => Value::Float(self.rest.try_get_f32_le().ok()?.into()),
            DECIMAL => Value::Decimal(self.text()?),
            TEXT => Value::Text(self.text()?),
            JSON => Value::Json(self.text()?),
            BYTES => Value::Bytes(self.bytes()?),
            LIST => Value::List(self.each(|from| from.value(depth))?),
            STRUCT => Value::Struct(self.each(|from| Some((from.text()?, from.value(depth)?)))?),
            MAP => Value::Map(self.each(|from| Some((from.value(depth)?, from.value(depth)?)))?),
            DATE => Value::Date(self.signed()?),
            TIME => Value::Time(self.signed()?),
            tag @ (TIMESTAMP | ZONED_TIMESTAMP) => Value::Timestamp {
                count: self.signed()?,
                unit: self.unit()?,
                zone: if tag == TIMESTAMP { None } else { Some(self.text()?) },
            },
            DURATION => Value::Duration { count: self.signed()?, unit: self.unit()? },
            ARRAY => Value::Array {
                dtype: self.text()?,
                shape: self.each(Self::number).filter(|shape| shape.len() <= MAX_DEPTH)?,
                data: self.bytes()?,
            },
            _ => return None,
        })
    }
}

/// Takes a number off the front of `bytes`.
pub(crate) fn leb128(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.try_get_u8().ok()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

pub(crate) fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(value: &Value) -> Bytes {
        let mut payload = PayloadWriter::with_capacity(0);
        payload.field("a", value);
        payload.finish()
    }

    fn one_of_each() -> Value {
        Value::List(vec![
            Value::Null,
            Value::Bool(false),
            Value::Bool(true),
            Value::Int(-65),
            Value::UInt(300),
            Value::BigInt("9".into()),
            Value::Float(0.1),
            Value::Float(0.5),
            Value::Decimal("1".into()),
            Value::Text("t".into()),
            Value::Json("2".into()),
            Value::Bytes("b".into()),
            Value::Struct(vec![("s".into(), Value::Null)]),
            Value::Map(vec![(Value::Date(1), Value::Time(2))]),
            Value::Timestamp { count: 1, unit: UNITS[0], zone: None },
            Value::Timestamp { count: 1, unit: UNITS[3], zone: Some("Z".into()) },
            Value::Duration { count: -1, unit: UNITS[1] },
            Value::Array { dtype: "|u1".into(), shape: vec![1], data: "x".into() },
        ])
    }

    /// Cached payloads outlive a release: a change here needs a new `DECODER_VERSION`.
    #[test]
    fn the_bytes_are_pinned() {
        let bytes = b"\x01a\x0c\x12\0\x01\x02\x03\x81\x01\x04\xac\x02\x05\x019\
            \x06\x9a\x99\x99\x99\x99\x99\xb9\x3f\x07\0\0\0\x3f\x08\x011\x09\x01t\x0a\x012\x0b\x01b\
            \x0d\x01\x01s\0\x0e\x01\x0f\x02\x10\x04\x11\x02\0\x12\x02\x03\x01Z\x13\x01\x01\
            \x14\x03|u1\x01\x01\x01x";
        assert_eq!(encode(&one_of_each()), bytes[..]);
        assert_eq!(decode(&bytes[..].into()), Some(vec![("a".into(), one_of_each())]));
    }

    #[test]
    fn the_extremes_of_integers_come_back() {
        let value = Value::List(vec![Value::Int(i64::MIN), Value::Int(i64::MAX), Value::UInt(!0)]);
        assert_eq!(decode(&encode(&value)), Some(vec![("a".into(), value)]));
    }

    #[test]
    fn a_cut_or_changed_payload_is_not_taken_for_the_original() {
        let whole = encode(&one_of_each());
        for at in 1..whole.len() {
            assert_eq!(decode(&whole.slice(..at)), None);
            let mut changed = whole.to_vec();
            changed[at] ^= 0xff;
            assert_ne!(decode(&changed.into()), decode(&whole));
        }
    }

    #[test]
    fn endless_nesting_is_refused() {
        let nested = [&[0][..], &[LIST, 1].repeat(100_000), &[NULL]].concat();
        assert_eq!(decode(&nested.into()), None);
    }

    #[test]
    fn binary_fields_are_slices_of_the_payload() {
        let payload = encode(&Value::Bytes("image".into()));
        let field = decode(&payload).unwrap()[0].1.to_bytes();
        assert!(payload.as_ptr_range().contains(&field.as_ptr()));
    }
}
