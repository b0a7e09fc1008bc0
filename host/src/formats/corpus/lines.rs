//! Decodes a file into UTF-8 text with Unix line endings.
//!
//! `BufRead::read_until` finds the lines. The code around it hands over a long line in parts, because a corpus may be
//! one line of gigabytes, and `BufRead::lines` would hold all of it in memory.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::decompress::Compression;
use super::{Fault, PART_BYTES};

/// Plain text is handed over in whole lines of about this size.
const PASSAGE_BYTES: usize = 32 << 10;

pub struct Lines {
    bytes: Box<dyn BufRead>,
    /// The byte that ends a line: LF, or CR in a file that starts with no LF in sight.
    terminator: u8,
    /// The number of the line that was last read from.
    number: u64,
    is_line_open: bool,
}

impl Lines {
    pub fn new(file: impl Read + 'static, compression: Option<Compression>) -> Self {
        let plain = match compression {
            Some(compression) => compression.decompress(file),
            None => Box::new(file),
        };
        let utf8 = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        Self { bytes: Box::new(BufReader::new(utf8)), terminator: b'\n', number: 0, is_line_open: false }
    }

    pub fn number(&self) -> u64 {
        self.number.max(1)
    }

    pub fn is_at_end(&mut self) -> Result<bool, Fault> {
        Ok(self.peek()?.is_none())
    }

    fn peek(&mut self) -> Result<Option<u8>, Fault> {
        Ok(self.bytes.fill_buf().map_err(|error| error.to_string())?.first().copied())
    }

    /// The next line with its newline, or the next part of a long one.
    pub fn part(&mut self) -> Result<Option<String>, Fault> {
        if self.is_at_end()? {
            return Ok(None);
        }
        let mut bytes = self.part_bytes()?;
        if self.number == 0 {
            if let Some(compression) = Compression::of_bytes(&bytes) {
                return Err(format!("it is compressed; add .{} to its name", compression.extension()));
            }
            // In a file with LF line ends, a lone CR is part of the text.
            if bytes.contains(&b'\r') && !bytes.ends_with(b"\n") {
                let rest = std::mem::replace(&mut self.bytes, Box::new(io::empty()));
                (self.bytes, self.terminator) = (Box::new(Cursor::new(bytes).chain(rest)), b'\r');
                bytes = self.part_bytes()?;
            }
        }
        let opens_line = !self.is_line_open;
        self.number += u64::from(opens_line);
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
        // Files that were concatenated keep their byte-order marks.
        let text = if opens_line { text.trim_start_matches('\u{feff}') } else { &text }.replace("\r\n", "\n");
        let text = if self.terminator == b'\r' { text.replace('\r', "\n") } else { text };
        self.is_line_open = !text.ends_with('\n');
        Ok(Some(text))
    }

    /// Reads up to a line's end or to the size of a part, but stops neither within a character nor within a CRLF.
    fn part_bytes(&mut self) -> Result<Vec<u8>, Fault> {
        let (mut bytes, mut input) = (Vec::new(), (&mut self.bytes).take(PART_BYTES as u64));
        input.read_until(self.terminator, &mut bytes).map_err(|error| error.to_string())?;
        while !bytes.ends_with(b"\n") && bytes.len() < PART_BYTES + 4 {
            let next = match self.peek()? {
                Some(b'\n') => b'\n',
                Some(continuation @ 0x80..0xc0) if bytes.len() >= PART_BYTES => continuation,
                _ => break,
            };
            bytes.push(next);
            self.bytes.consume(1);
        }
        Ok(bytes)
    }

    /// Reads whole lines, or parts of a long one, until they fill a passage. It is empty only at the end of the file.
    pub fn passage(&mut self) -> Result<String, Fault> {
        let mut text = String::new();
        while text.len() < PASSAGE_BYTES {
            let Some(part) = self.part()? else { break };
            text += &part;
        }
        Ok(text)
    }
}
