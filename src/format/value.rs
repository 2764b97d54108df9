//! What a sample's field holds.

use bytes::Bytes;

/// The content of one field of a sample. `docs/formats.md` says which type of each format becomes
/// which variant.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A missing value.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer of a signed type.
    Int(i64),
    /// An integer of an unsigned type.
    UInt(u64),
    /// An integer too large for 64 bits, as decimal digits after an optional `-`.
    BigInt(String),
    /// A floating-point number. Narrower types are widened, which is exact.
    Float(f64),
    /// An exact decimal number as text, such as `-12.50` or `12E+3`.
    Decimal(String),
    /// Text.
    Text(String),
    /// A JSON document, not parsed.
    Json(String),
    /// Binary data, such as an encoded image.
    Bytes(Bytes),
    /// Values in order.
    List(Vec<Value>),
    /// Named values, in the schema's order.
    Struct(Vec<(String, Value)>),
    /// Keys with their values, in the order stored.
    Map(Vec<(Value, Value)>),
    /// A calendar day, in days since 1970-01-01.
    Date(i64),
    /// A time of day, in nanoseconds since midnight.
    Time(i64),
    /// A moment, or without a zone a reading of the calendar and the clock.
    Timestamp {
        /// How many units after 1970-01-01T00:00:00, which is in UTC if there is a zone.
        count: i64,
        /// What is counted.
        unit: TimeUnit,
        /// The zone to show it in: a name such as `Europe/Oslo`, or an offset such as `+01:00`.
        zone: Option<String>,
    },
    /// A length of time.
    Duration {
        /// How many units.
        count: i64,
        /// What is counted.
        unit: TimeUnit,
    },
    /// An n-dimensional array.
    Array {
        /// The type of an element as NumPy's `dtype.str` spells it, such as `<f4` or `|u1`.
        dtype: String,
        /// The length of each axis. A NumPy scalar has none.
        shape: Vec<u64>,
        /// The elements in row-major order, in the byte order of `dtype`, at any alignment.
        data: Bytes,
    },
}

/// What a [`Value::Timestamp`] or a [`Value::Duration`] counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TimeUnit {
    /// Seconds.
    Second,
    /// Thousandths of a second.
    Millisecond,
    /// Millionths of a second.
    Microsecond,
    /// Billionths of a second.
    Nanosecond,
}

impl TimeUnit {
    /// How many nanoseconds one of these lasts.
    pub fn nanoseconds(self) -> i64 {
        match self {
            Self::Second => 1_000_000_000,
            Self::Millisecond => 1_000_000,
            Self::Microsecond => 1_000,
            Self::Nanosecond => 1,
        }
    }
}
