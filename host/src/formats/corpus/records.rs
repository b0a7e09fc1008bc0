//! Whole rows of a file with all their fields, for tasks and prompts.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde_json::Value;

use super::arrow::ArrowRows;
use super::csv::CsvRecords;
use super::files::{self, Layout, TextFile};
use super::json::JsonRows;
use super::lines::Lines;
use super::parquet::ParquetRows;
use super::row::{Records, TOO_LONG};
use super::{Fault, MAX_TEXT_BYTES, open_data};
use crate::formats::shard::map_file;
use crate::types::{Error, Observer, Result};

/// All of a file's records are kept in memory, and a small file can hold billions of them.
const MOST_RECORDS: usize = 1 << 20;

/// A file of records. A row of a table is an object, a row of CSV a list of strings, and a line of plain text a string.
pub struct RecordFile(TextFile);

impl RecordFile {
    /// Finds files, folders and files of hub data sets, but reads none yet.
    pub fn find(names: &[PathBuf], observer: &dyn Observer) -> Result<Vec<Self>> {
        Ok(files::find(names, observer)?.into_iter().map(Self).collect())
    }

    /// Its name as the user gave it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its name without folders, and without the extensions of its format and compression.
    pub fn stem(&self) -> String {
        let name = Path::new(self.name());
        let inner = if self.0.compression.is_some() { name.with_extension("") } else { name.into() };
        inner.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    /// What `parse` makes of its records. It gives `None` for one to skip, and a fault gets the record's place.
    pub fn read<T>(
        &self,
        observer: &dyn Observer,
        mut parse: impl FnMut(Value) -> Result<Option<T>, Fault>,
    ) -> Result<Vec<T>> {
        let path = self.0.obtain(observer)?;
        let mut records = self.open(&path).map_err(|why| files::unreadable(self.name(), why))?;
        let mut found = Vec::new();
        for _ in 0..=MOST_RECORDS {
            observer.stop_if_cancelled()?;
            let next = records.next_record().and_then(|record| record.map(&mut parse).transpose());
            match next.map_err(|why| Error::Text(format!("{}, {}: {why}", self.name(), records.place())))? {
                Some(item) => found.extend(item),
                None if found.is_empty() => return Err(files::unreadable(self.name(), "it has no rows; give it some")),
                None => return Ok(found),
            }
        }
        Err(files::unreadable(self.name(), "it has over a million rows; give a sample of them"))
    }

    fn open(&self, path: &Path) -> Result<Box<dyn Records>, Fault> {
        let bytes = open_data(path).map_err(|error| error.to_string())?;
        let lines = |bytes| Lines::new(bytes, self.0.compression);
        Ok(match self.0.layout {
            Layout::Plain => Box::new(PlainRecords(lines(bytes))),
            Layout::Json => Box::new(JsonRows::new(lines(bytes), None)),
            Layout::Csv => Box::new(CsvRecords::new(lines(bytes))),
            Layout::Parquet => Box::new(ParquetRows::open_whole(bytes)?),
            Layout::Arrow => {
                Box::new(ArrowRows::new(Bytes::from_owner(map_file(path).map_err(|error| error.to_string())?), None))
            }
        })
    }
}

struct PlainRecords(Lines);

impl Records for PlainRecords {
    fn next_record(&mut self) -> Result<Option<Value>, Fault> {
        let mut line = String::new();
        while !line.ends_with('\n') {
            let Some(part) = self.0.part()? else { break };
            line += &part;
            if line.len() > MAX_TEXT_BYTES {
                return Err(TOO_LONG.into());
            }
        }
        Ok((!line.is_empty()).then(|| line.trim_end().into()))
    }

    fn place(&self) -> String {
        format!("line {}", self.0.number())
    }
}
