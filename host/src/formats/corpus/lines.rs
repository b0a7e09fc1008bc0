//! Decodes a file into UTF-8 text with Unix line endings.
//!
//! `BufRead::read_until` finds the lines. The code around it hands over a long line in parts, because a corpus may be
//! one line of gigabytes, and `BufRead::lines` would hold all of it in memory.

use std::io::{self, BufRead, BufReader, Read, Take};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{Fault, MAX_TEXT_BYTES, PART_BYTES};

/// Plain text is handed over in whole lines of about this size.
const PASSAGE_BYTES: usize = 32 << 10;
/// Text shrinks to a third or a tenth.
const MAX_INFLATION: u64 = 200;

pub struct Lines {
    bytes: Box<dyn BufRead>,
    /// Of the line that was last read from.
    number: u64,
    is_line_open: bool,
}

impl Lines {
    pub fn new(file: impl Read + 'static, is_gzipped: bool) -> Self {
        let plain: Box<dyn Read> = match is_gzipped {
            true => Box::new(Inflater { decoder: MultiGzDecoder::new(file.take(u64::MAX)), inflated: 0 }),
            false => Box::new(file),
        };
        let utf8 = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        Self { bytes: Box::new(BufReader::new(utf8)), number: 0, is_line_open: false }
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
        let (mut bytes, opens_line) = (Vec::new(), !self.is_line_open);
        self.number += u64::from(opens_line);
        (&mut self.bytes).take(PART_BYTES as u64).read_until(b'\n', &mut bytes).map_err(|error| error.to_string())?;
        // A part ends neither within a character nor within a CRLF.
        while (PART_BYTES..PART_BYTES + 4).contains(&bytes.len()) && !bytes.ends_with(b"\n") {
            let Some(next @ (0x80..0xc0 | b'\n')) = self.peek()? else { break };
            bytes.push(next);
            self.bytes.consume(1);
        }
        self.is_line_open = !bytes.ends_with(b"\n");
        if bytes.starts_with(b"\x1f\x8b") && self.number == 1 {
            return Err("it is compressed; add .gz to its name".into());
        }
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or("it is not UTF-8 text; save the file as UTF-8")?;
        // Files that were joined keep their byte-order marks.
        Ok(Some(if opens_line { text.trim_start_matches('\u{feff}') } else { &text }.replace("\r\n", "\n")))
    }

    /// Some whole lines, or as far as a part of a long one.
    pub fn passage(&mut self) -> Result<String, Fault> {
        let mut text = String::new();
        while text.len() < PASSAGE_BYTES {
            let Some(part) = self.part()? else { break };
            text += &part;
        }
        Ok(text)
    }
}

struct Inflater<R> {
    /// What is left of the limit tells how much has been read.
    decoder: MultiGzDecoder<Take<R>>,
    inflated: u64,
}

impl<R: Read> Read for Inflater<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged = |error| io::Error::other(format!("it is damaged, or no gzip file ({error}); fetch it again"));
        let count = self.decoder.read(buffer).map_err(damaged)?;
        self.inflated += count as u64;
        let compressed = u64::MAX - self.decoder.get_ref().limit();
        if self.inflated > MAX_TEXT_BYTES as u64 && self.inflated / MAX_INFLATION > compressed {
            return Err(io::Error::other(format!(
                "it unpacks to over {MAX_INFLATION} times its size; if it is text, unpack it first"
            )));
        }
        Ok(count)
    }
}
