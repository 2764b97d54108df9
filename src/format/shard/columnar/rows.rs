//! A record batch's rows as payloads.

use arrow_array::{
    Array, ArrayRef, BinaryViewArray, RecordBatch, cast::AsArray, downcast_dictionary_array,
    downcast_primitive_array, downcast_run_array, types::*,
};
use arrow_buffer::ArrowNativeType;
use arrow_schema::{DataType, Field, IntervalUnit, TimeUnit as Unit};
use bytes::Bytes;

use super::{
    guarded,
    tensors::{self, Form},
};
use crate::{
    Result,
    format::{
        shard::{Emit, limits},
        stored::value_codec::{MAX_DEPTH, MAX_VALUES, PayloadWriter},
        value::{TimeUnit, Value},
    },
};

/// Smaller values are quicker copied.
const WORTH_SHARING: usize = 4096;

/// Hands `emit` these columns of each row.
pub(super) fn each(batch: &RecordBatch, columns: &[usize], at: u64, emit: Emit) -> Result<()> {
    (0..batch.num_rows()).try_for_each(|row| emit(guarded(at, || payload(batch, columns, row))?))
}

fn payload(batch: &RecordBatch, columns: &[usize], row: usize) -> Result<Bytes, String> {
    let mut size = Size::default();
    size.add(columns.len(), 0)?;
    let fields = columns.iter().map(|&column| {
        let field = batch.schema_ref().field(column);
        Ok((size.text(field.name())?, size.field(field, batch.column(column), row, 0)?))
    });
    let fields: Vec<_> = fields.collect::<Result<_, String>>()?;
    let mut payload = PayloadWriter::with_capacity(size.bytes + 6 * size.values);
    fields.iter().for_each(|(name, value)| payload.field(name, value));
    Ok(payload.finish())
}

/// What a row has grown to. Dictionaries, runs and nulls let a few bytes stand for any amount.
#[derive(Default)]
struct Size {
    values: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, values: usize, bytes: usize) -> Result<(), String> {
        self.values = self.values.saturating_add(values);
        self.bytes = self.bytes.saturating_add(bytes);
        let most = limits::SAMPLE.most;
        if self.values > MAX_VALUES || self.bytes as u64 > most {
            return Err(format!("a row has more than {MAX_VALUES} values or {most} bytes"));
        }
        Ok(())
    }

    fn text(&mut self, text: &str) -> Result<String, String> {
        self.add(0, text.len()).map(|()| text.to_owned())
    }

    fn bytes(&mut self, bytes: &[u8]) -> Result<Value, String> {
        self.add(0, bytes.len()).map(|()| Value::Bytes(Bytes::copy_from_slice(bytes)))
    }

    /// A large value stays in its page until it is written to the payload.
    fn viewed(&mut self, array: &BinaryViewArray, row: usize) -> Result<Value, String> {
        let bytes = array.value(row);
        if bytes.len() < WORTH_SHARING {
            return self.bytes(bytes);
        }
        self.add(0, bytes.len())?;
        // The third word of a long value's view is the number of its buffer.
        let page = &array.data_buffers()[(array.views()[row] >> 64) as u32 as usize];
        Ok(Value::Bytes(Bytes::from(page.clone()).slice_ref(bytes)))
    }

    fn field(
        &mut self,
        field: &Field,
        array: &dyn Array,
        row: usize,
        depth: usize,
    ) -> Result<Value, String> {
        let Some(extension) = field.extension_type_name() else {
            return self.value(array, row, depth);
        };
        if let Some(form) = Form::of(field).filter(|_| array.is_valid(row)) {
            return self.tensor(&form, array, row, depth);
        }
        Ok(match (self.value(array, row, depth)?, extension) {
            (Value::Text(json), tensors::JSON) => Value::Json(json),
            (Value::Int(byte), tensors::BOOL8) => Value::Bool(byte != 0),
            (value, _) => value,
        })
    }

    fn tensor(
        &mut self,
        form: &Form,
        array: &dyn Array,
        row: usize,
        depth: usize,
    ) -> Result<Value, String> {
        let misfit = || "a tensor does not have its shape".to_owned();
        let part = |name| list_at(array.as_struct_opt()?.column_by_name(name)?, row);
        let (items, stored) = match &form.shape {
            Some(shape) => (list_at(array, row), Some(shape.clone())),
            None => {
                let axes =
                    part("shape").filter(|axes| axes.len() < MAX_DEPTH).ok_or_else(misfit)?;
                let axis = |nth| match scalar(&axes, nth)? {
                    Value::Int(axis) => u64::try_from(axis).ok(),
                    _ => None,
                };
                (part("data"), (0..axes.len()).map(axis).collect())
            }
        };
        let (items, stored) = items.zip(stored).ok_or_else(misfit)?;
        self.add(0, items.len().saturating_mul(items.data_type().primitive_width().unwrap_or(1)))?;
        let (shape, places) = form.arrange(stored, items.len()).ok_or_else(misfit)?;
        let Some((dtype, mut data)) = tensors::elements(&items) else {
            // Every list counts, and an empty tensor may have any number of them.
            let lists = shape.iter().fold(1u64, |lists, &axis| lists.saturating_mul(axis.max(1)));
            self.add((lists as usize).saturating_mul(shape.len()), 0)?;
            let places = places.unwrap_or_else(|| (0..items.len()).collect());
            let values =
                places.into_iter().map(|place| self.value(&items, place, depth + shape.len()));
            let values: Vec<_> = values.collect::<Result<_, _>>()?;
            return Ok(tensors::nest(&mut values.into_iter(), &shape));
        };
        if let Some((places, width)) = places.zip(data.len().checked_div(items.len())) {
            data =
                places.iter().flat_map(|place| &data[place * width..][..width]).copied().collect();
        }
        Ok(Value::Array { dtype: dtype.to_owned(), shape, data: data.into() })
    }

    fn list(&mut self, field: &Field, items: &dyn Array, depth: usize) -> Result<Value, String> {
        self.add(items.len(), 0)?;
        let is_plain = field.extension_type_name().is_none();
        let items = (0..items.len()).map(|row| match is_plain {
            true => self.value(items, row, depth + 1),
            false => self.field(field, items, row, depth + 1),
        });
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn value(&mut self, array: &dyn Array, row: usize, depth: usize) -> Result<Value, String> {
        if depth >= MAX_DEPTH {
            return Err(format!("a column is nested more than {MAX_DEPTH} deep"));
        }
        if array.is_null(row) {
            return Ok(Value::Null);
        }
        let unknown = || format!("a column has the unknown type {}", array.data_type());
        Ok(match array.data_type() {
            DataType::Utf8 => Value::Text(self.text(array.as_string::<i32>().value(row))?),
            DataType::LargeUtf8 => Value::Text(self.text(array.as_string::<i64>().value(row))?),
            DataType::Utf8View => Value::Text(self.text(array.as_string_view().value(row))?),
            DataType::Binary => self.bytes(array.as_binary::<i32>().value(row))?,
            DataType::LargeBinary => self.bytes(array.as_binary::<i64>().value(row))?,
            DataType::BinaryView => self.viewed(array.as_binary_view(), row)?,
            DataType::FixedSizeBinary(_) => self.bytes(array.as_fixed_size_binary().value(row))?,
            DataType::List(item)
            | DataType::LargeList(item)
            | DataType::ListView(item)
            | DataType::LargeListView(item)
            | DataType::FixedSizeList(item, _) => {
                self.list(item, &list_at(array, row).ok_or_else(unknown)?, depth)?
            }
            DataType::Struct(fields) => {
                self.add(fields.len(), 0)?;
                let fields =
                    fields.iter().zip(array.as_struct().columns()).map(|(field, column)| {
                        Ok((self.text(field.name())?, self.field(field, column, row, depth + 1)?))
                    });
                Value::Struct(fields.collect::<Result<_, String>>()?)
            }
            DataType::Map(..) => {
                let pairs = array.as_map().value(row);
                self.add(pairs.len().saturating_mul(2), 0)?;
                let pairs = (0..pairs.len()).map(|row| {
                    let mut side = |side: usize| {
                        self.field(&pairs.fields()[side], pairs.column(side), row, depth + 1)
                    };
                    Ok((side(0)?, side(1)?))
                });
                Value::Map(pairs.collect::<Result<_, String>>()?)
            }
            DataType::Union(..) => self.value(&array.as_union().value(row), 0, depth + 1)?,
            DataType::Dictionary(..) => downcast_dictionary_array! {
                array => self.value(array.values(), array.keys().value(row).as_usize(), depth + 1)?,
                _ => return Err(unknown()),
            },
            DataType::RunEndEncoded(..) => downcast_run_array! {
                array => self.value(array.values(), array.get_physical_index(row), depth + 1)?,
                _ => return Err(unknown()),
            },
            other => {
                if let DataType::Timestamp(_, Some(zone)) = other {
                    self.add(0, zone.len())?;
                }
                scalar(array, row).ok_or_else(unknown)?
            }
        })
    }
}

/// The items of a row, in any of the types of lists.
fn list_at(array: &dyn Array, row: usize) -> Option<ArrayRef> {
    Some(match array.data_type() {
        DataType::List(_) => array.as_list::<i32>().value(row),
        DataType::LargeList(_) => array.as_list::<i64>().value(row),
        DataType::ListView(_) => array.as_list_view::<i32>().value(row),
        DataType::LargeListView(_) => array.as_list_view::<i64>().value(row),
        DataType::FixedSizeList(..) => array.as_fixed_size_list().value(row),
        _ => return None,
    })
}

fn unit_of(unit: &Unit) -> TimeUnit {
    match unit {
        Unit::Second => TimeUnit::Second,
        Unit::Millisecond => TimeUnit::Millisecond,
        Unit::Microsecond => TimeUnit::Microsecond,
        Unit::Nanosecond => TimeUnit::Nanosecond,
    }
}

/// A value of a type of fixed size.
fn scalar(array: &dyn Array, row: usize) -> Option<Value> {
    macro_rules! get {
        ($type:ty) => {
            array.as_primitive::<$type>().value(row)
        };
    }
    let count = || downcast_primitive_array!(array => array.value(row).to_i64(), _ => None);
    Some(match array.data_type() {
        DataType::Null => Value::Null,
        DataType::Boolean => Value::Bool(array.as_boolean().value(row)),
        DataType::Int8 => Value::Int(get!(Int8Type).into()),
        DataType::Int16 => Value::Int(get!(Int16Type).into()),
        DataType::Int32 => Value::Int(get!(Int32Type).into()),
        DataType::Int64 => Value::Int(get!(Int64Type)),
        DataType::UInt8 => Value::UInt(get!(UInt8Type).into()),
        DataType::UInt16 => Value::UInt(get!(UInt16Type).into()),
        DataType::UInt32 => Value::UInt(get!(UInt32Type).into()),
        DataType::UInt64 => Value::UInt(get!(UInt64Type)),
        DataType::Float16 => Value::Float(get!(Float16Type).into()),
        DataType::Float32 => Value::Float(get!(Float32Type).into()),
        DataType::Float64 => Value::Float(get!(Float64Type)),
        DataType::Decimal32(_, scale) => decimal(get!(Decimal32Type).to_string(), *scale),
        DataType::Decimal64(_, scale) => decimal(get!(Decimal64Type).to_string(), *scale),
        DataType::Decimal128(_, scale) => decimal(get!(Decimal128Type).to_string(), *scale),
        DataType::Decimal256(_, scale) => decimal(get!(Decimal256Type).to_string(), *scale),
        DataType::Date32 => Value::Date(count()?),
        DataType::Date64 => Value::Date(count()?.div_euclid(86_400_000)),
        DataType::Time32(unit) | DataType::Time64(unit) => {
            Value::Time(count()?.saturating_mul(unit_of(unit).nanoseconds()))
        }
        DataType::Timestamp(unit, zone) => Value::Timestamp {
            count: count()?,
            unit: unit_of(unit),
            zone: zone.as_deref().filter(|zone| !zone.is_empty()).map(str::to_owned),
        },
        DataType::Duration(unit) => Value::Duration { count: count()?, unit: unit_of(unit) },
        DataType::Interval(IntervalUnit::YearMonth) => interval(get!(IntervalYearMonthType), 0, 0),
        DataType::Interval(IntervalUnit::DayTime) => {
            let value = get!(IntervalDayTimeType);
            interval(0, value.days, i64::from(value.milliseconds) * 1_000_000)
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let value = get!(IntervalMonthDayNanoType);
            interval(value.months, value.days, value.nanoseconds)
        }
        _ => return None,
    })
}

/// The integer `whole` with the point moved `scale` places to the left.
fn decimal(whole: String, scale: i8) -> Value {
    let places = usize::from(scale.unsigned_abs());
    let (sign, digits) = whole.split_at(usize::from(whole.starts_with('-')));
    Value::Decimal(match scale {
        0 => whole,
        ..0 => format!("{whole}E+{places}"),
        1.. => {
            let digits = format!("{digits:0>width$}", width = places + 1);
            let (before, after) = digits.split_at(digits.len() - places);
            format!("{sign}{before}.{after}")
        }
    })
}

fn interval(months: i32, days: i32, nanoseconds: i64) -> Value {
    let parts = [("months", months.into()), ("days", days.into()), ("nanoseconds", nanoseconds)];
    Value::Struct(parts.map(|(name, count)| (name.to_owned(), Value::Int(count))).into())
}
