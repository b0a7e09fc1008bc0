//! Decompresses the pages of a Parquet column, within limits.
//!
//! The `parquet` crate parses and decodes the pages, but its own decompression has no limit and no setting for one. It
//! allocates whatever size a page header claims, and inflates gzip to the end whatever the header claims, so a file of
//! a few megabytes takes gigabytes. Its zstd codec also needs a C library.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use ruzstd::decoding::StreamingDecoder;

/// Writers aim at pages of 1 MiB, but some check the size only after every thousand rows, however long those are.
const MAX_PAGE_BYTES: usize = 256 << 20;
/// The limit for a page whose values may all be in memory at once, which is a dictionary or a page of lists.
const MAX_PAGE_VALUES: u32 = 1 << 23;

fn too_large() -> ParquetError {
    ParquetError::NYI("a part of it is over 256 MiB long, or has over 2^23 values".into())
}

/// A file that gives out no more than a page's worth at once.
pub struct Bounded<R>(pub R);

impl<R: Length> Length for Bounded<R> {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl<R: ChunkReader> ChunkReader for Bounded<R> {
    type T = R::T;

    fn get_read(&self, start: u64) -> Result<R::T> {
        self.0.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        if length > MAX_PAGE_BYTES { Err(too_large()) } else { self.0.get_bytes(start, length) }
    }
}

pub struct Pages<R: ChunkReader> {
    stored: SerializedPageReader<R>,
    compression: Compression,
    holds_lists: bool,
}

impl<R: ChunkReader> Pages<R> {
    pub fn open(file: Arc<R>, column: &ColumnChunkMetaData) -> Result<Self> {
        // Told that the pages are not compressed, the crate hands them over as they are.
        let as_stored = column.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
        Ok(Self {
            stored: SerializedPageReader::new(file, &as_stored, 0, None)?,
            compression: column.compression(),
            holds_lists: column.column_descr().max_rep_level() > 0,
        })
    }

    /// Decompresses a page in place. Its first `plain` bytes are not compressed.
    fn unpack(&self, page: &mut Bytes, plain: usize) -> Result<()> {
        let (levels, packed) = page.split_at_checked(plain).ok_or(ParquetError::EOF("a page is cut short".into()))?;
        let (mut bytes, limit) = (levels.to_vec(), MAX_PAGE_BYTES as u64 + 1);
        match self.compression {
            Compression::UNCOMPRESSED => return Ok(()),
            _ if packed.is_empty() => return Ok(()),
            Compression::SNAPPY if snap::raw::decompress_len(packed).map_err(damaged)? > MAX_PAGE_BYTES => {
                return Err(too_large());
            }
            Compression::SNAPPY => bytes.extend(snap::raw::Decoder::new().decompress_vec(packed).map_err(damaged)?),
            Compression::GZIP(_) => _ = MultiGzDecoder::new(packed).take(limit).read_to_end(&mut bytes)?,
            Compression::ZSTD(_) => {
                StreamingDecoder::new(packed).map_err(damaged)?.take(limit).read_to_end(&mut bytes)?;
            }
            _ => return Err(ParquetError::NYI("its compression is not snappy, gzip or zstd".into())),
        }
        *page = bytes.into();
        if page.len() > MAX_PAGE_BYTES { Err(too_large()) } else { Ok(()) }
    }
}

fn damaged(cause: impl ToString) -> ParquetError {
    ParquetError::General(cause.to_string())
}

impl<R: ChunkReader> PageReader for Pages<R> {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        // The crate would take an empty page for the column's end.
        let has_values = |page: &Page| page.num_values() > 0 || matches!(page, Page::DictionaryPage { .. });
        let next = self.stored.find(|page| page.as_ref().map_or(true, has_values));
        let Some(mut page) = next.transpose()? else { return Ok(None) };
        if !matches!(
            page.encoding(),
            Encoding::PLAIN | Encoding::RLE | Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY
        ) {
            return Err(ParquetError::NYI(format!("its encoding {} is not supported", page.encoding())));
        }
        if page.num_values() > MAX_PAGE_VALUES && (self.holds_lists || matches!(page, Page::DictionaryPage { .. })) {
            return Err(too_large());
        }
        match &mut page {
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => self.unpack(buf, 0)?,
            Page::DataPageV2 { is_compressed: false, .. } => {}
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. } => {
                self.unpack(buf, *def_levels_byte_len as usize + *rep_levels_byte_len as usize)?;
            }
        }
        Ok(Some(page))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.stored.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.stored.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.stored.at_record_boundary()
    }
}

impl<R: ChunkReader> Iterator for Pages<R> {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}
