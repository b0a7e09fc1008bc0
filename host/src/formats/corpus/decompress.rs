//! Decompresses a file as it is read, and refuses one that is built to expand without end.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::MAX_TEXT_BYTES;

/// Real text compresses to between a third and a tenth of its size.
const MAX_RATIO: u64 = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub const ALL: [Self; 2] = [Self::Gzip, Self::Zstd];

    pub fn extension(self) -> &'static str {
        match self {
            Self::Gzip => "gz",
            Self::Zstd => "zst",
        }
    }

    /// The compression whose magic number these bytes start with.
    pub fn of_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn decompress(self, file: impl Read + 'static) -> Box<dyn Read> {
        let bytes_in = Rc::default();
        let file = Counted { file, bytes: Rc::clone(&bytes_in) };
        let (decoder, name): (Box<dyn Read>, _) = match self {
            Self::Gzip => (Box::new(MultiGzDecoder::new(file)), "gzip"),
            Self::Zstd => (Box::new(ZstdFrames { file: BufReader::new(file), frame: FrameDecoder::new() }), "zstd"),
        };
        Box::new(Limited { decoder, name, bytes_in, bytes_out: 0 })
    }
}

struct Counted<R> {
    file: R,
    bytes: Rc<Cell<u64>>,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&count| self.bytes.update(|bytes| bytes + count as u64))
    }
}

struct Limited {
    decoder: Box<dyn Read>,
    name: &'static str,
    bytes_in: Rc<Cell<u64>>,
    bytes_out: u64,
}

impl Read for Limited {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged =
            |error| io::Error::other(format!("it is damaged, or no {} file ({error}); fetch it again", self.name));
        let count = self.decoder.read(buffer).map_err(damaged)?;
        self.bytes_out += count as u64;
        if self.bytes_out > MAX_TEXT_BYTES as u64 && self.bytes_out / MAX_RATIO > self.bytes_in.get() {
            return Err(io::Error::other(format!(
                "it unpacks to over {MAX_RATIO} times its size; if it is text, unpack it first"
            )));
        }
        Ok(count)
    }
}

/// Reads every frame of a zstd file. The reader of `ruzstd` stops after the first, and ignores its checksum.
struct ZstdFrames<R> {
    file: BufReader<R>,
    frame: FrameDecoder,
}

impl<R: Read> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                self.frame
                    .decode_blocks(&mut self.file, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
                continue;
            }
            let stored = self.frame.get_checksum_from_data();
            if stored.is_some() && stored != self.frame.get_calculated_checksum() {
                return Err(io::Error::other("its checksum is wrong"));
            }
            if self.file.fill_buf()?.is_empty() {
                return Ok(0);
            }
            // Only a used decoder refuses a window of over 100 MiB, so it first gets an empty frame.
            const EMPTY_FRAME: &[u8] = b"\x28\xb5\x2f\xfd\x20\x00\x01\x00\x00";
            self.frame.decode_all(EMPTY_FRAME, &mut []).map_err(io::Error::other)?;
            match self.frame.reset(&mut self.file) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut (&mut self.file).take(length.into()), &mut io::sink())?;
                }
                outcome => outcome.map_err(io::Error::other)?,
            }
        }
        self.frame.read(buffer)
    }
}
