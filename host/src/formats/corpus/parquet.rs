//! Rows of a Parquet file. Only the text's own columns are read, a page at a time.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;
use serde_json::{Value, json};

use super::parquet_pages::{Bounded, Pages};
use super::row::{MAX_VALUES, Row, Rows, TOO_LONG, choose_field, neither_text_nor_chat};
use super::{Fault, MAX_TEXT_BYTES};

pub struct ParquetRows<R> {
    file: Arc<Bounded<R>>,
    metadata: ParquetMetaData,
    field: String,
    /// The column of a text, or those of a chat's roles and contents.
    columns: Vec<usize>,
    /// For each of them, in the row group before `next_group`.
    readers: Vec<ColumnReaderImpl<ByteArrayType>>,
    next_group: usize,
    number: u64,
}

impl<R: ChunkReader + 'static> ParquetRows<R> {
    pub fn open(file: R, named: Option<&str>) -> Result<Self, Fault> {
        let file = Bounded(file);
        let metadata = guarded(|| ParquetMetaDataReader::new().parse_and_finish(&file))?;
        let schema = metadata.file_metadata().schema_descr();
        let fields: Vec<_> = schema.root_schema().get_fields().iter().map(|field| field.name()).collect();
        let field = choose_field(named, &fields)?;
        let strings = |name: &str, lists: i16| {
            schema.columns().iter().position(|column| {
                (column.physical_type(), column.max_rep_level(), column.name()) == (Type::BYTE_ARRAY, lists, name)
                    && column.path().parts().first().is_some_and(|top| top == field)
            })
        };
        let chat = || Some(vec![strings("role", 1)?, strings("content", 1)?]);
        let columns = strings(field, 0).map(|text| vec![text]).or_else(chat);
        let columns = columns.ok_or_else(|| neither_text_nor_chat(field))?;
        let (file, field) = (Arc::new(file), field.into());
        Ok(Self { file, metadata, field, columns, readers: Vec::new(), next_group: 0, number: 0 })
    }

    /// The next row's strings in each column, without its nulls.
    fn next_cells(&mut self) -> Result<Option<Vec<Vec<ByteArray>>>, ParquetError> {
        loop {
            let mut cells = Vec::new();
            for reader in &mut self.readers {
                let mut strings = Vec::new();
                let (.., levels) =
                    reader.read_records(1, Some(&mut Vec::new()), Some(&mut Vec::new()), &mut strings)?;
                // The crate does not count a last list that an empty page follows.
                cells.extend((levels > 0).then_some(strings));
            }
            if !cells.is_empty() {
                return Ok(Some(cells));
            }
            let Some(group) = self.metadata.row_groups().get(self.next_group) else { return Ok(None) };
            self.next_group += 1;
            let open = |&column: &usize| {
                let pages = Pages::open(self.file.clone(), group.column(column))?;
                Ok(ColumnReaderImpl::new(group.column(column).column_descr_ptr(), Box::new(pages)))
            };
            self.readers = self.columns.iter().map(open).collect::<Result<_, ParquetError>>()?;
        }
    }
}

impl<R: ChunkReader + 'static> Rows for ParquetRows<R> {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        self.number += 1;
        let Some(cells) = guarded(|| self.next_cells())? else { return Ok(None) };
        let strings = || cells.iter().flatten();
        if strings().count() > MAX_VALUES || strings().map(ByteArray::len).sum::<usize>() > MAX_TEXT_BYTES {
            return Err(TOO_LONG.into());
        }
        let text = |bytes: &ByteArray| bytes.as_utf8().map(Value::from).map_err(|_| "it is not UTF-8 text; mend it");
        let message = |(role, content)| Ok(json!({ "role": text(role)?, "content": text(content)? }));
        let value = match &cells[..] {
            [own] if self.columns.len() == 1 => own.first().map_or(Ok(Value::Null), text)?,
            [roles, contents] if roles.len() == contents.len() => {
                roles.iter().zip(contents).map(message).collect::<Result<_, Fault>>()?
            }
            _ => return Err(neither_text_nor_chat(&self.field)),
        };
        Row::of_field(&self.field, value).map(Some)
    }

    fn place(&self) -> String {
        format!("row {}", self.number)
    }
}

/// The `parquet` crate panics on some damage. That becomes a fault here, and is not printed.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, Fault> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                usual(info);
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    match outcome {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(ParquetError::NYI(what))) => {
            Err(format!("{what}; write it again with pyarrow's defaults, or as .jsonl"))
        }
        Ok(Err(error)) => Err(format!("it is damaged, or no Parquet file ({error}); fetch it again")),
        Err(_) => Err("it is damaged; fetch it again".into()),
    }
}
