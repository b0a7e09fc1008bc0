//! Rows of a CSV or TSV file whose first row names the columns.

use std::io::{self, Cursor, Read};

use csv::{Reader, ReaderBuilder, StringRecord};
use serde_json::Value;

use super::lines::Lines;
use super::row::{Records, Row, Rows, TOO_LONG, choose_fields};
use super::{Fault, MAX_TEXT_BYTES};

/// Spreadsheets use a semicolon where the decimal mark is a comma.
const DELIMITERS: [u8; 3] = *b",;\t";

pub struct CsvRows {
    records: CsvRecords,
    field: Option<String>,
    /// The index and the name of each column that holds text.
    columns: Vec<(usize, String)>,
    width: usize,
}

/// Rows as lists of cells.
pub struct CsvRecords {
    reader: Reader<Input>,
    /// The number of lines that were read before the first row.
    header_lines: u64,
    line: u64,
}

impl CsvRecords {
    /// Reads a file with commas, from its first line.
    pub fn new(lines: Lines) -> Self {
        Self::with_delimiter(lines, b',', 0)
    }

    fn with_delimiter(lines: Lines, delimiter: u8, header_lines: u64) -> Self {
        let reader = builder(delimiter).from_reader(Input { lines, part: Cursor::default(), row_bytes: 0 });
        Self { reader, header_lines, line: header_lines }
    }

    fn next_cells(&mut self) -> Result<Option<StringRecord>, Fault> {
        let mut record = StringRecord::new();
        self.reader.get_mut().row_bytes = 0;
        self.line = self.header_lines + self.reader.position().line();
        Ok(self.reader.read_record(&mut record).map_err(|error| error.to_string())?.then_some(record))
    }
}

impl Records for CsvRecords {
    fn next_record(&mut self) -> Result<Option<Value>, Fault> {
        Ok(self.next_cells()?.map(|cells| cells.iter().collect()))
    }

    fn place(&self) -> String {
        format!("line {}", self.line)
    }
}

impl CsvRows {
    pub fn open(mut lines: Lines, field: Option<String>) -> Result<Self, Fault> {
        let is_filler = |line: &str| line.starts_with("sep=") || line.bytes().all(|byte| b",;\" \t\n".contains(&byte));
        let mut header = String::new();
        while is_filler(&header) {
            header = lines.part()?.ok_or("it is empty; give it a row of column names and some text")?;
        }
        // The right delimiter is the one that makes the wanted column appear. Of several, the widest split wins.
        let mut splits = DELIMITERS.map(|delimiter| {
            let names = builder(delimiter).from_reader(header.as_bytes()).records().flatten().next();
            (delimiter, names.unwrap_or_default())
        });
        splits.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        let choose = |names: &StringRecord| {
            let names: Vec<_> = names.iter().collect();
            let column = |field: &str| Some((names.iter().position(|&name| name == field)?, field.to_owned()));
            choose_fields(field.as_deref(), &names).map(|fields| fields.into_iter().filter_map(column).collect())
        };
        let (delimiter, names) = splits.iter().find(|(_, names)| choose(names).is_ok()).unwrap_or(&splits[0]);
        let columns = choose(names).map_err(|why: Fault| {
            format!("{why}. If its first row does not name the columns, make it so, or save the rows as .jsonl")
        })?;
        // After a space, a double quote is ordinary text, so quoted texts would be misread.
        if names.iter().skip(1).any(|name| name.starts_with(' ')) {
            return Err("it has spaces after its delimiters; remove them, or save the rows as .jsonl".into());
        }
        let (header_lines, width) = (lines.number(), names.len());
        Ok(Self { records: CsvRecords::with_delimiter(lines, *delimiter, header_lines), field, columns, width })
    }
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

impl Rows for CsvRows {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        let Some(record) = self.records.next_cells()? else { return Ok(None) };
        if record.iter().all(|cell| cell.trim().is_empty()) {
            return Ok(Some(Row::Null));
        }
        // More cells than names mean a delimiter within a text, of which only the start would be read.
        if record.iter().skip(self.width).any(|cell| !cell.is_empty()) {
            let (found, width) = (record.len(), self.width);
            return Err(format!(
                "the row has {found} cells, but the first has {width}; put each text in double quotes"
            ));
        }
        let cells = self
            .columns
            .iter()
            .map(|(index, name)| (name.clone(), record.get(*index).filter(|cell| !cell.is_empty()).into()));
        Row::of_fields(cells.collect(), self.field.as_deref()).map(Some)
    }
}

impl Records for CsvRows {
    fn next_record(&mut self) -> Result<Option<Value>, Fault> {
        self.records.next_record()
    }

    fn place(&self) -> String {
        self.records.place()
    }
}

/// The decoded text as a stream that fails when one row takes too much of it, as after a quote that is never closed.
struct Input {
    lines: Lines,
    part: Cursor<String>,
    row_bytes: usize,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > MAX_TEXT_BYTES {
            return Err(io::Error::other(TOO_LONG));
        }
        while self.part.position() == self.part.get_ref().len() as u64 {
            let Some(part) = self.lines.part().map_err(io::Error::other)? else { break };
            self.part = Cursor::new(part);
        }
        self.part.read(buffer).inspect(|count| self.row_bytes += count)
    }
}
