//! The entry point through which tests and fuzzers reach the readers of text.

use std::io::Cursor;

use bytes::Bytes;
use serde_json::Value;

use super::arrow::ArrowRows;
use super::csv::CsvRows;
use super::decompress::Compression;
use super::json::JsonRows;
use super::lines::Lines;
use super::parquet::ParquetRows;
use super::row::{Row, Rows};

/// Reading stops here, because a few bytes of Parquet can hold billions of rows.
const MOST_ROWS: usize = 10_000;

/// Reads bytes in every format of text, and tells whether they are rows in any.
///
/// # Panics
///
/// If a list of rows is read otherwise than by a parser that takes it whole.
pub fn exercise_text_readers(bytes: &[u8]) -> bool {
    let lines = || Lines::new(Cursor::new(bytes.to_vec()), Compression::of_bytes(bytes));
    let mut plain = lines();
    while plain.passage().is_ok_and(|text| !text.is_empty()) {}
    let json = count(JsonRows::new(lines(), None));
    if let Ok(list) = serde_json::from_slice::<Vec<Value>>(bytes) {
        let is_shallow = bytes.iter().filter(|byte| b"[{".contains(byte)).count() < 64;
        let whole = list.iter().all(|row| Row::of_json(row.clone(), None).is_ok()).then_some(list.len().min(MOST_ROWS));
        assert!(json == whole || !is_shallow, "{json:?} rows, where there are {whole:?}");
    }
    let mut counts = vec![json, CsvRows::open(lines(), None).ok().and_then(count)];
    // The fixtures keep their chats in `turns`.
    for field in [None, Some("turns")] {
        counts.push(ParquetRows::open(Bytes::copy_from_slice(bytes), field).ok().and_then(count));
        counts.push(count(ArrowRows::new(Bytes::copy_from_slice(bytes), field.map(String::from))));
    }
    counts.iter().any(|&rows| rows > Some(0))
}

fn count(mut rows: impl Rows) -> Option<usize> {
    std::iter::from_fn(|| rows.next_row().transpose()).take(MOST_ROWS).try_fold(0, |sum, row| row.ok().map(|_| sum + 1))
}
