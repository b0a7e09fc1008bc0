//! Text to calibrate or score on, read only as far as it is needed.

mod arrow;
mod csv;
mod decompress;
mod files;
mod fuzz;
mod json;
mod lines;
mod pandas;
mod panics;
mod parquet;
mod parquet_column;
mod parquet_pages;
mod records;
mod row;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use arrow::ArrowRows;
use bytes::Bytes;
use csv::CsvRows;
pub use files::local_text_files;
use files::{Layout, TextFile};
pub use fuzz::exercise_text_readers;
use json::JsonRows;
use lines::Lines;
pub(super) use panics::catch_panic;
use parquet::ParquetRows;
pub use records::RecordFile;
use row::{Row, Rows};

use super::chat::ChatTemplate;
use super::shard::map_file;
use crate::types::{Error, Observer, Result};

/// The most bytes in a row, and in a text that is tokenized at once.
pub const MAX_TEXT_BYTES: usize = 64 << 20;
/// A longer line or row is handed over in parts, so that a job may stop within it.
const PART_BYTES: usize = 256 << 10;
/// This many blank rows in succession mean that the wrong field is read. A small file can hold billions of them.
const MAX_BLANK_ROWS: u64 = 1 << 20;

/// Why a file cannot be read, and the remedy. The file's name and the place are added later.
type Fault = String;

/// What lies between a piece and the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// Nothing lies between them, so a token may span the two.
    Cut,
    Line,
    Document,
}

/// A document, or a part of a long one.
pub struct Piece {
    pub text: String,
    pub ending: Ending,
    /// Whether a chat template wrote the text, in which case it has its start token already.
    pub is_chat: bool,
}

enum Reader {
    Plain(Lines),
    Rows(Box<dyn Rows>),
}

/// Files of text, one after another.
pub struct Corpus<'a> {
    name: String,
    files: std::vec::IntoIter<TextFile>,
    field: Option<String>,
    model_folder: PathBuf,
    template: Option<ChatTemplate>,
    observer: &'a dyn Observer,
    /// The name of the open file, and its reader.
    reader: Option<(String, Reader)>,
    /// The parts of a long row that are still to come, the last first.
    parts: Vec<Piece>,
    blank_rows: u64,
}

impl<'a> Corpus<'a> {
    /// Finds files, folders and files of hub data sets, but reads none yet. Chats take the model's template.
    pub fn open(
        names: &[PathBuf],
        field: Option<&str>,
        model_folder: &Path,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        Ok(Self {
            name: names.iter().map(|name| name.display().to_string()).collect::<Vec<_>>().join(" + "),
            files: files::find(names, observer)?.into_iter(),
            field: field.map(String::from),
            model_folder: model_folder.into(),
            template: None,
            observer,
            reader: None,
            parts: Vec::new(),
            blank_rows: 0,
        })
    }

    /// The names of the texts as the user gave them.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns `None` after the last piece.
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        while self.parts.is_empty() {
            self.observer.stop_if_cancelled()?;
            let Some((name, mut reader)) =
                self.reader.take().map_or_else(|| self.next_file(), |open| Ok(Some(open)))?
            else {
                break;
            };
            let has_more = match &mut reader {
                Reader::Plain(lines) => self.read_plain(lines).map_err(|why| format!("line {}: {why}", lines.number())),
                Reader::Rows(rows) => self.read_row(&mut **rows).map_err(|why| format!("{}: {why}", rows.place())),
            };
            if has_more.map_err(|why| Error::Text(format!("{name}, {why}")))? {
                self.reader = Some((name, reader));
            }
        }
        Ok(self.parts.pop())
    }

    fn next_file(&mut self) -> Result<Option<(String, Reader)>> {
        let Some(file) = self.files.next() else { return Ok(None) };
        let fail = |why: Fault| files::unreadable(&file.name, why);
        let path = file.obtain(self.observer)?;
        let bytes = open_data(&path).map_err(|error| fail(error.to_string()))?;
        let (field, lines) = (self.field.clone(), |bytes| Lines::new(bytes, file.compression));
        let reader = match file.layout {
            Layout::Plain => Reader::Plain(lines(bytes)),
            Layout::Json => Reader::Rows(Box::new(JsonRows::new(lines(bytes), field))),
            Layout::Csv => Reader::Rows(Box::new(CsvRows::open(lines(bytes), field).map_err(fail)?)),
            Layout::Arrow => {
                let map = map_file(&path).map_err(|error| fail(error.to_string()))?;
                Reader::Rows(Box::new(ArrowRows::new(Bytes::from_owner(map), field)))
            }
            Layout::Parquet => Reader::Rows(Box::new(ParquetRows::open(bytes, field.as_deref()).map_err(fail)?)),
        };
        Ok(Some((file.name, reader)))
    }

    fn read_plain(&mut self, lines: &mut Lines) -> Result<bool, Fault> {
        let (text, has_more) = (lines.passage()?, !lines.is_at_end()?);
        let ending = match has_more {
            true if !text.ends_with('\n') => Ending::Cut,
            false if self.files.len() > 0 => Ending::Document,
            _ => Ending::Line,
        };
        self.parts.extend((!text.is_empty()).then_some(Piece { text, ending, is_chat: false }));
        Ok(has_more)
    }

    fn read_row(&mut self, rows: &mut dyn Rows) -> Result<bool, Fault> {
        let Some(row) = rows.next_row()? else { return Ok(false) };
        let (text, is_chat) = match row {
            Row::Null => (None, false),
            Row::Text(text) => (Some(text), false),
            Row::Chat(chat) => (Some(self.template()?.render(chat)?), true),
        };
        self.blank_rows = if text.as_ref().is_none_or(|text| text.trim().is_empty()) { self.blank_rows + 1 } else { 0 };
        if self.blank_rows > MAX_BLANK_ROWS {
            return Err(
                "over a million rows in succession are blank; name the field that has text with --text-field".into()
            );
        }
        self.parts = text.map_or(Vec::new(), |text| parts_from_last(&text, is_chat));
        Ok(true)
    }

    fn template(&mut self) -> Result<&ChatTemplate, Fault> {
        let template = self.template.take().or_else(|| ChatTemplate::of(&self.model_folder));
        let missing = "the row is a chat, but the model has no chat template; give it plain text";
        Ok(self.template.insert(template.ok_or(missing)?))
    }
}

/// Opens a file, unless it is the pointer that a clone without Git LFS leaves in its place.
fn open_data(path: &Path) -> io::Result<File> {
    const POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
    let (mut file, mut start) = (File::open(path)?, Vec::new());
    (&mut file).take(POINTER.len() as u64).read_to_end(&mut start)?;
    if start == POINTER {
        return Err(io::Error::other("it is a Git LFS pointer; run `git lfs pull`"));
    }
    file.rewind().map(|()| file)
}

/// Cuts a document into pieces, and returns them with the last one first.
fn parts_from_last(mut document: &str, is_chat: bool) -> Vec<Piece> {
    let mut parts = Vec::new();
    while parts.is_empty() || !document.is_empty() {
        let (rest, part) = document.split_at(document.floor_char_boundary(document.len().saturating_sub(PART_BYTES)));
        let ending = if parts.is_empty() { Ending::Document } else { Ending::Cut };
        parts.push(Piece { text: part.into(), ending, is_chat });
        document = rest;
    }
    parts
}
