//! Rows of JSON. Each is cut out and measured before it is parsed, so that a file of any size takes little memory.

use super::lines::Lines;
use super::row::{MAX_VALUES, Row, Rows, TOO_LONG};
use super::{Fault, MAX_TEXT_BYTES};

const MAX_DEPTH: usize = 64;

/// What may come next, between rows.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    RowOrList,
    Row,
    FirstItem,
    Item,
    Comma,
    Nothing,
}

pub struct JsonRows {
    lines: Lines,
    field: Option<String>,
    is_one_a_line: bool,
    expected: Expected,
    /// A line or a part of one, and how much of it is used.
    part: String,
    used: usize,
    /// Of the last row's start, or of its fault.
    line: Option<u64>,
}

impl JsonRows {
    /// Of a `.jsonl` file.
    pub fn one_a_line(lines: Lines, field: Option<String>) -> Self {
        Self { is_one_a_line: true, expected: Expected::Row, ..Self::free(lines, field) }
    }

    /// Of a `.json` file: one list of rows, or rows one after another, with line breaks anywhere.
    pub fn free(lines: Lines, field: Option<String>) -> Self {
        Self { lines, field, is_one_a_line: false, expected: Expected::RowOrList, part: "".into(), used: 0, line: None }
    }

    /// Empty only at the end of the file.
    fn unused(&mut self) -> Result<&str, Fault> {
        while self.used == self.part.len() {
            let Some(part) = self.lines.part()? else { break };
            (self.part, self.used) = (part, 0);
        }
        Ok(&self.part[self.used..])
    }

    /// Passes what lies between rows, and tells whether one follows.
    fn find_row(&mut self) -> Result<bool, Fault> {
        use Expected::*;
        loop {
            let next = self.unused()?.chars().next();
            self.expected = match (self.expected, next) {
                (same, Some(letter)) if letter.is_whitespace() => same,
                (RowOrList | Row | Nothing, None) => return Ok(false),
                (_, None) => return Err("the list has no end, so the file is cut short; fetch it again".into()),
                (RowOrList, Some('[')) => FirstItem,
                (FirstItem | Comma, Some(']')) => Nothing,
                (Comma, Some(',')) => Item,
                (Comma, _) => return Err("it is not JSON; put a comma between the rows of a list".into()),
                (Nothing, _) => {
                    return Err("more follows the list of rows; write one list, or one object a line".into());
                }
                (outside_or_in, _) => {
                    self.expected = if matches!(outside_or_in, RowOrList | Row) { Row } else { Comma };
                    return Ok(true);
                }
            };
            self.used += next.map_or(0, char::len_utf8);
        }
    }

    fn cut_row(&mut self) -> Result<String, Fault> {
        let (mut row, mut nesting, is_one_a_line) = (String::new(), Nesting::default(), self.is_one_a_line);
        loop {
            let unused = self.unused()?;
            let end = nesting.find_end(unused, is_one_a_line)?;
            let taken = &unused[..end.unwrap_or(unused.len())];
            if row.len() + taken.len() > MAX_TEXT_BYTES {
                return Err(TOO_LONG.into());
            }
            row += taken;
            let count = taken.len();
            self.used += count;
            if end.is_some() || count == 0 {
                return Ok(row);
            }
        }
    }
}

impl Rows for JsonRows {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        self.line = None;
        if !self.find_row()? {
            return Ok(None);
        }
        let first_line = *self.line.insert(self.lines.number());
        let row = serde_json::from_str(&self.cut_row()?).map_err(|error| {
            self.line = Some(first_line + error.line().saturating_sub(1) as u64);
            let (words, remedy) =
                (error.to_string(), if self.is_one_a_line { "write one object a line" } else { "mend it" });
            format!("it is not JSON ({}); {remedy}", words.split(" at line ").next().unwrap_or_default())
        })?;
        Row::of_json(row, self.field.as_deref()).map(Some)
    }

    fn place(&self) -> String {
        format!("line {}", self.line.unwrap_or(self.lines.number()))
    }
}

/// Where in a row its text so far has led.
#[derive(Default)]
struct Nesting {
    depth: usize,
    values: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Where the row ends in its next stretch of text, if there. What is not JSON is left to the parser.
    fn find_end(&mut self, text: &str, is_one_a_line: bool) -> Result<Option<usize>, Fault> {
        for (at, byte) in text.bytes().enumerate() {
            match (self.is_in_string, byte) {
                (_, b'\n') if is_one_a_line || self.is_in_string => return Ok(Some(at)),
                (true, _) if self.is_escaped => self.is_escaped = false,
                (true, b'\\') => self.is_escaped = true,
                (_, b'"') => self.is_in_string ^= true,
                (true, _) => {}
                (_, b',' | b']' | b'\n') if self.depth == 0 && !is_one_a_line => return Ok(Some(at)),
                (_, b'[' | b'{') => self.depth += 1,
                (_, b']' | b'}') if self.depth == 1 && !is_one_a_line => return Ok(Some(at + 1)),
                (_, b']' | b'}') => self.depth = self.depth.saturating_sub(1),
                (_, b',') => self.values += 1,
                _ => {}
            }
            self.values += usize::from(!self.is_in_string && matches!(byte, b'[' | b'{'));
            if self.depth > MAX_DEPTH {
                return Err(format!("the row is nested over {MAX_DEPTH} deep; keep only its text"));
            } else if self.values > MAX_VALUES {
                return Err("the row has over a million values; keep only its text".into());
            }
        }
        Ok(None)
    }
}
