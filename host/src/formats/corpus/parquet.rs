//! Rows of a Parquet file. Only the columns that are needed are read, a page at a time.

use std::sync::Arc;

use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;
use parquet::schema::types::ColumnDescPtr;
use serde_json::Value;

use super::Fault;
use super::panics::catch_panic;
use super::parquet_column::Column;
use super::parquet_pages::{Bounded, Pages};
use super::row::{Budget, Records, Row, Rows, TOOLS, choose_fields, drop_absent_keys, neither_text_nor_chat};

/// The parts of a message that chat templates use. Data sets store many more, in any type and encoding.
const MESSAGE_KEYS: [&str; 9] =
    ["role", "content", "from", "value", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking"];

pub struct ParquetRows<R> {
    file: Arc<Bounded<R>>,
    metadata: ParquetMetaData,
    field: Option<String>,
    /// The indices of the leaf columns that are read.
    leaves: Vec<usize>,
    /// A reader for each of `leaves`, in the row group before `next_group`.
    columns: Vec<Column>,
    next_group: usize,
    number: u64,
}

impl<R: ChunkReader + 'static> ParquetRows<R> {
    /// Reads every column.
    pub fn open_whole(file: R) -> Result<Self, Fault> {
        let file = Arc::new(Bounded(file));
        let metadata = guarded(|| ParquetMetaDataReader::new().parse_and_finish(&*file))?;
        let leaves = Vec::from_iter(0..metadata.file_metadata().schema_descr().num_columns());
        Ok(Self { file, metadata, field: None, leaves, columns: Vec::new(), next_group: 0, number: 0 })
    }

    /// Reads only the columns that hold the text.
    pub fn open(file: R, named: Option<&str>) -> Result<Self, Fault> {
        let whole = Self::open_whole(file)?;
        let schema = whole.metadata.file_metadata().schema_descr();
        let names: Vec<_> = schema.root_schema().get_fields().iter().map(|field| field.name()).collect();
        let leaves_of = |field: &str, is_wanted: fn(&ColumnDescPtr) -> bool| -> Vec<usize> {
            let is_under = |leaf: &ColumnDescPtr| leaf.path().parts().first().is_some_and(|top| top == field);
            let leaves = schema.columns().iter().enumerate();
            leaves.filter(|(_, leaf)| is_under(leaf) && is_wanted(leaf)).map(|(index, _)| index).collect()
        };
        let mut leaves = Vec::new();
        for field in choose_fields(named, &names)? {
            let found = leaves_of(field, |leaf| match leaf.path().parts() {
                [_] => true,
                path => path[1..].iter().any(|key| MESSAGE_KEYS.contains(&key.as_str())),
            });
            if found.is_empty() {
                return Err(neither_text_nor_chat(field));
            }
            leaves.extend(found);
        }
        if leaves.iter().any(|&leaf| schema.column(leaf).max_rep_level() > 0) && named != Some(TOOLS) {
            leaves.extend(leaves_of(TOOLS, |_| true));
        }
        Ok(Self { field: named.map(String::from), leaves, ..whole })
    }

    /// Returns `false` after the last row group.
    fn open_next_group(&mut self) -> Result<bool, ParquetError> {
        let Some(group) = self.metadata.row_groups().get(self.next_group) else { return Ok(false) };
        self.next_group += 1;
        let open = |&leaf: &usize| {
            let pages = Pages::open(self.file.clone(), group.column(leaf))?;
            Column::new(group.schema_descr(), leaf, Box::new(pages))
        };
        self.columns = self.leaves.iter().map(open).collect::<Result<_, _>>()?;
        Ok(true)
    }
}

impl<R: ChunkReader + 'static> Rows for ParquetRows<R> {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        self.next_record()?.map(|row| Row::of_json(row, self.field.as_deref())).transpose()
    }
}

impl<R: ChunkReader + 'static> Records for ParquetRows<R> {
    fn next_record(&mut self) -> Result<Option<Value>, Fault> {
        self.number += 1;
        loop {
            let (mut row, mut budget, mut columns_read) = (Value::Null, Budget::default(), 0);
            for column in &mut self.columns {
                columns_read += usize::from(guarded(|| column.read_into(&mut row, &mut budget))??);
            }
            if columns_read > 0 && columns_read < self.columns.len() {
                return Err("it is damaged, for its columns differ in length; fetch it again".into());
            }
            if let Value::Object(mut fields) = row {
                fields.values_mut().for_each(drop_absent_keys);
                return Ok(Some(fields.into()));
            }
            if !guarded(|| self.open_next_group())? {
                return Ok(None);
            }
        }
    }

    fn place(&self) -> String {
        format!("row {}", self.number)
    }
}

/// Words the errors of the `parquet` crate, and the panics with which it meets some damage.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, Fault> {
    match catch_panic(read) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(ParquetError::NYI(what))) => {
            Err(format!("{what}; write it again with pyarrow's defaults, or as .jsonl"))
        }
        Ok(Err(error)) => Err(format!("it is damaged, or no Parquet file ({error}); fetch it again")),
        Err(_) => Err("it is damaged; fetch it again".into()),
    }
}
