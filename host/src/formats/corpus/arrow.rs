//! Rows of an Arrow stream, which is what `save_to_disk` of the `datasets` library writes.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int32Type, Int64Type};
use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_schema::{ArrowError, DataType};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::Fault;
use super::panics::catch_panic;
use super::row::{Budget, Records, Row, Rows, TOOLS, choose_fields, drop_absent_keys};

pub struct ArrowRows {
    /// The rest of the file. Batches point into it, so no length in a damaged header is ever allocated.
    rest: Buffer,
    decoder: StreamDecoder,
    batch: Option<RecordBatch>,
    next_in_batch: usize,
    field: Option<String>,
    number: u64,
}

impl ArrowRows {
    pub fn new(file: Bytes, field: Option<String>) -> Self {
        Self { rest: file.into(), decoder: StreamDecoder::new(), batch: None, next_in_batch: 0, field, number: 0 }
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>, ArrowError> {
        match self.decoder.decode(&mut self.rest)? {
            None => self.decoder.finish().map(|()| None),
            batch => Ok(batch),
        }
    }

    /// The fields of the next row that `choose` picks from its names.
    fn next_fields(
        &mut self,
        choose: impl for<'a> Fn(&[&'a str]) -> Result<Vec<&'a str>, Fault>,
    ) -> Result<Option<Map<String, Value>>, Fault> {
        self.number += 1;
        let damaged = |why| format!("it is damaged, or no uncompressed Arrow stream ({why}); save it as .parquet");
        let batch = loop {
            match &self.batch {
                Some(batch) if self.next_in_batch < batch.num_rows() => break batch,
                _ => {
                    let batch = catch_panic(|| self.next_batch().map_err(|error| error.to_string()));
                    let Some(batch) = batch.flatten().map_err(damaged)? else { return Ok(None) };
                    (self.batch, self.next_in_batch) = (Some(batch), 0);
                }
            }
        };
        let names: Vec<_> = batch.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
        let (mut fields, mut budget) = (Map::new(), Budget::default());
        for name in choose(&names)? {
            let Some(column) = batch.column_by_name(name) else { continue };
            let mut value = catch_panic(|| cell(column, self.next_in_batch, &mut budget)).map_err(damaged)??;
            drop_absent_keys(&mut value);
            fields.insert(name.into(), value);
        }
        self.next_in_batch += 1;
        Ok(Some(fields))
    }
}

impl Rows for ArrowRows {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        let named = self.field.clone();
        let fields = self.next_fields(|names| Ok([choose_fields(named.as_deref(), names)?, vec![TOOLS]].concat()))?;
        fields.map(|fields| Row::of_fields(fields, named.as_deref())).transpose()
    }
}

impl Records for ArrowRows {
    fn next_record(&mut self) -> Result<Option<Value>, Fault> {
        Ok(self.next_fields(|names| Ok(names.to_vec()))?.map(Value::Object))
    }

    fn place(&self) -> String {
        format!("row {}", self.number)
    }
}

/// One element of an array as JSON. A type that no text or chat is made of becomes `false`, which is no text either.
fn cell(array: &dyn Array, index: usize, budget: &mut Budget) -> Result<Value, Fault> {
    budget.count_value()?;
    let mut list = |items: &dyn Array| (0..items.len()).map(|item| cell(items, item, budget)).collect();
    match array.data_type() {
        DataType::Null => Ok(Value::Null),
        _ if array.is_null(index) => Ok(Value::Null),
        DataType::List(_) => list(&array.as_list::<i32>().value(index)),
        DataType::LargeList(_) => list(&array.as_list::<i64>().value(index)),
        DataType::Utf8 => budget.string(array.as_string::<i32>().value(index)),
        DataType::LargeUtf8 => budget.string(array.as_string::<i64>().value(index)),
        DataType::Utf8View => budget.string(array.as_string_view().value(index)),
        DataType::Boolean => Ok(array.as_boolean().value(index).into()),
        DataType::Int32 => Ok(array.as_primitive::<Int32Type>().value(index).into()),
        DataType::Int64 => Ok(array.as_primitive::<Int64Type>().value(index).into()),
        DataType::Float64 => Ok(array.as_primitive::<Float64Type>().value(index).into()),
        DataType::Struct(fields) => {
            let members = fields.iter().zip(array.as_struct().columns());
            members.map(|(field, column)| Ok((field.name(), cell(column, index, budget)?))).collect()
        }
        _ => Ok(false.into()),
    }
}
