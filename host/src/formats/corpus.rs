//! Text to calibrate or score on, read only as far as it is needed.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::types::{Error, Result};

/// A longer line is not a row of text.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// Plain text is handed over in pieces of about this size.
const PIECE_BYTES: usize = 32 << 10;

/// A document, or a part of a long one.
pub struct Piece {
    pub text: String,
    /// Whether the next piece belongs to another document.
    pub ends_document: bool,
}

/// A `.jsonl` file, whose rows each have a `text`, or a `.txt` file, which is one document.
pub struct Corpus {
    path: PathBuf,
    reader: BufReader<File>,
    has_rows: bool,
    line_number: u64,
}

impl Corpus {
    /// Opens a file by its extension.
    pub fn open(path: &Path) -> Result<Self> {
        let fail =
            |why: &dyn std::fmt::Display| Error::Text(format!("cannot read text from {}: {why}", path.display()));
        let file = File::open(path).map_err(|error| fail(&error))?;
        let has_rows = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("jsonl") => true,
            Some("txt") => false,
            _ => return Err(fail(&"give a .txt file, or a .jsonl file whose rows have a \"text\"")),
        };
        Ok(Self { path: path.into(), reader: BufReader::new(file), has_rows, line_number: 0 })
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// All of it, with two newlines between documents.
    pub fn joined(self) -> Result<String> {
        let (mut text, mut separator) = (String::new(), "");
        for piece in self {
            let piece = piece?;
            text.extend([separator, &piece.text]);
            separator = if piece.ends_document { "\n\n" } else { "" };
        }
        Ok(text)
    }

    fn fault(&self, why: impl std::fmt::Display) -> Error {
        Error::Text(format!("{}, line {}: {why}", self.path.display(), self.line_number))
    }

    /// The next line with its newline, as a Unix editor would have saved it.
    fn line(&mut self) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        self.line_number += 1;
        match (&mut self.reader)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut bytes)
            .map_err(|error| self.fault(error))?
        {
            0 => return Ok(None),
            length if length as u64 == MAX_LINE_BYTES => return Err(self.fault("it is over 64 MiB long; split it")),
            _ => {}
        }
        let line = String::from_utf8(bytes).ok().filter(|line| !line.contains('\0'));
        let line = line.ok_or_else(|| self.fault("it is not UTF-8 text; save the file as UTF-8"))?;
        Ok(Some(line.trim_start_matches('\u{feff}').replace("\r\n", "\n")))
    }

    fn row(&mut self) -> Result<Option<Piece>> {
        while let Some(line) = self.line()? {
            if line.trim().is_empty() {
                continue;
            }
            let row: Value = serde_json::from_str(&line).map_err(|error| {
                self.fault(format_args!("it is not JSON (column {}); write one object a line", error.column()))
            })?;
            let text =
                row["text"].as_str().ok_or_else(|| self.fault("the row has no \"text\" string; give each row one"))?;
            return Ok(Some(Piece { text: text.into(), ends_document: true }));
        }
        Ok(None)
    }

    fn lines(&mut self) -> Result<Option<Piece>> {
        let mut text = String::new();
        while text.len() < PIECE_BYTES {
            let Some(line) = self.line()? else { break };
            text += &line;
        }
        Ok((!text.is_empty()).then_some(Piece { text, ends_document: false }))
    }
}

impl Iterator for Corpus {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        if self.has_rows { self.row() } else { self.lines() }.transpose()
    }
}
