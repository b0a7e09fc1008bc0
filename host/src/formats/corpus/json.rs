//! Rows of JSON, parsed one at a time so that a file of any size takes little memory.
//!
//! The parser is `jiter`. Unlike `serde_json`, it can stop after one item of a list, and it takes the `NaN` and
//! `Infinity` that Python writes.

use bytes::Bytes;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use serde_json::{Map, Value};

use super::lines::Lines;
use super::row::{MAX_DEPTH, MAX_VALUES, Records, Row, Rows, TOO_LONG, TOO_MANY_VALUES};
use super::{Fault, MAX_TEXT_BYTES, pandas};

/// A syntax error this close to the end of the buffer may only mean that a token is cut in two.
const LONGEST_TOKEN: usize = r"\ud83d\udc08".len();

const AS_RECORDS: &str = "If it is a table, write it as records: to_json(path, orient=\"records\", lines=True)";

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

/// One list of rows, or rows one after another. Line breaks may be anywhere, so this reads JSON Lines too.
pub struct JsonRows {
    lines: Lines,
    field: Option<String>,
    expected: Expected,
    /// The remaining rows of a table that was stored as one object.
    table: std::vec::IntoIter<Value>,
    buffer: String,
    /// The number of bytes at the start of `buffer` that are parsed.
    used: usize,
    /// The line on which the unparsed text starts.
    next_line: u64,
    /// The line on which the last row started, or on which reading or parsing failed.
    line: u64,
}

impl JsonRows {
    pub fn new(lines: Lines, field: Option<String>) -> Self {
        Self {
            lines,
            field,
            expected: Expected::RowOrList,
            table: Default::default(),
            buffer: String::new(),
            used: 0,
            next_line: 1,
            line: 1,
        }
    }

    fn unparsed(&self) -> &str {
        &self.buffer[self.used..]
    }

    fn consume(&mut self, bytes: usize) {
        self.next_line += self.unparsed()[..bytes].matches('\n').count() as u64;
        self.used += bytes;
    }

    /// Doubles the unparsed text, so that parsing a row again and again takes linear time. It stops at the row's first
    /// line break, where most rows end. Returns `false` at the end of the file.
    fn read_more(&mut self) -> Result<bool, Fault> {
        self.buffer.drain(..std::mem::take(&mut self.used));
        let (before, is_first_line) = (self.buffer.len(), !self.buffer.contains('\n'));
        while self.buffer.len() <= (2 * before).min(MAX_TEXT_BYTES) {
            let Some(part) = self.lines.part().inspect_err(|_| self.line = self.lines.number())? else { break };
            self.buffer += &part;
            if is_first_line && part.ends_with('\n') {
                break;
            }
        }
        Ok(self.buffer.len() > before)
    }

    /// Skips what lies between rows, and tells whether another row follows.
    fn find_row(&mut self) -> Result<bool, Fault> {
        use Expected::*;
        loop {
            self.consume(self.unparsed().len() - self.unparsed().trim_start().len());
            let next = self.unparsed().chars().next();
            if next.is_none() && self.read_more()? {
                continue;
            }
            self.line = if next.is_some() { self.next_line } else { self.lines.number() };
            self.expected = match (self.expected, next) {
                (RowOrList | Row | Nothing, None) => return Ok(false),
                (_, None) => return Err("the list has no end, so the file is cut short; fetch it again".into()),
                (RowOrList, Some('[')) => FirstItem,
                (FirstItem | Comma, Some(']')) => Nothing,
                (Comma, Some(',')) => Item,
                (Comma, _) => return Err("it is not JSON; put a comma between the rows of a list".into()),
                (Nothing, _) => {
                    return Err("more follows the list of rows; write one list, or one object a line".into());
                }
                (place, _) => {
                    self.expected = if matches!(place, RowOrList | Row) { Row } else { Comma };
                    return Ok(true);
                }
            };
            self.consume(1);
        }
    }

    fn parse_row(&mut self) -> Result<Value, Fault> {
        loop {
            let (outcome, base, length) = {
                let mut parser = RowParser::new(self.unparsed().as_bytes());
                (parser.row(), parser.base, parser.position())
            };
            let error = match outcome {
                Ok(_) if length > MAX_TEXT_BYTES => return Err(TOO_LONG.into()),
                Ok(row) => {
                    self.consume(length);
                    return Ok(row);
                }
                Err(ParseError::Limit(fault)) => return Err(fault),
                Err(ParseError::Syntax(error)) => error,
            };
            let (at, buffered) = (base + error.index, self.unparsed().len());
            let may_be_cut = at + LONGEST_TOKEN >= buffered;
            if may_be_cut && buffered > MAX_TEXT_BYTES {
                return Err(TOO_LONG.into());
            }
            if !(may_be_cut && self.read_more()?) {
                // A missing brace or comma shows only on the next line, so the line of the last good token is named.
                let parsed = self.unparsed().as_bytes()[..at.min(buffered)].trim_ascii_end();
                self.line = self.next_line + parsed.iter().filter(|&&byte| byte == b'\n').count() as u64;
                return Err(format!("it is not JSON ({}); mend it", error.error_type));
            }
        }
    }
}

impl Rows for JsonRows {
    fn next_row(&mut self) -> Result<Option<Row>, Fault> {
        loop {
            if let Some(row) = self.table.next() {
                return Row::of_json(row, self.field.as_deref()).map(Some);
            }
            let is_first = self.expected == Expected::RowOrList;
            if !self.find_row()? {
                return Ok(None);
            }
            let may_be_table = is_first && self.expected == Expected::Row;
            let mut row = self.parse_row().map_err(|why| match why.as_str() {
                TOO_LONG | TOO_MANY_VALUES if may_be_table => format!("{why}. {AS_RECORDS}"),
                _ => why,
            })?;
            let object = row.as_object_mut().filter(|_| may_be_table);
            match object.and_then(|object| pandas::take_rows(object, self.field.as_deref())) {
                Some(rows) => self.table = rows.into_iter(),
                None => {
                    let is_nested = |value: &Value| value.is_object() || value.is_array();
                    let has_columns = row.is_array() || row.as_object().is_some_and(|row| row.values().all(is_nested));
                    let explain = |why| if is_first && has_columns { format!("{why}. {AS_RECORDS}") } else { why };
                    return Row::of_json(row, self.field.as_deref()).map(Some).map_err(explain);
                }
            }
        }
    }
}

impl Records for JsonRows {
    fn next_record(&mut self) -> Result<Option<Value>, Fault> {
        self.find_row()?.then(|| self.parse_row()).transpose()
    }

    fn place(&self) -> String {
        format!("line {}", self.line)
    }
}

enum ParseError {
    Syntax(JiterError),
    Limit(Fault),
}

impl From<JiterError> for ParseError {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Builds the value at the start of a text, within the limits on a row's depth and number of values.
struct RowParser<'a> {
    text: &'a [u8],
    jiter: Jiter<'a>,
    /// Where in `text` the input of `jiter` starts.
    base: usize,
    values: usize,
}

impl<'a> RowParser<'a> {
    fn new(text: &'a [u8]) -> Self {
        Self { text, jiter: Jiter::new(text).with_allow_inf_nan(), base: 0, values: 0 }
    }

    fn position(&self) -> usize {
        self.base + self.jiter.current_index()
    }

    fn row(&mut self) -> Result<Value, ParseError> {
        let first = self.jiter.peek()?;
        self.value(first, 0)
    }

    fn value(&mut self, kind: Peek, depth: usize) -> Result<Value, ParseError> {
        self.values += 1;
        if self.values > MAX_VALUES + 1 {
            return Err(ParseError::Limit(TOO_MANY_VALUES.into()));
        }
        Ok(match kind {
            Peek::Array | Peek::Object if depth == MAX_DEPTH => {
                return Err(ParseError::Limit(format!("the row is nested over {MAX_DEPTH} deep; keep only its text")));
            }
            Peek::Array => {
                let (mut items, mut next) = (Vec::new(), self.jiter.known_array()?);
                while let Some(kind) = next {
                    items.push(self.value(kind, depth + 1)?);
                    next = self.jiter.array_step()?;
                }
                items.into()
            }
            Peek::Object => {
                let (mut fields, mut next) = (Map::new(), self.jiter.known_object()?.map(String::from));
                while let Some(key) = next {
                    let kind = self.jiter.peek()?;
                    fields.insert(key, self.value(kind, depth + 1)?);
                    next = self.jiter.next_key()?.map(String::from);
                }
                fields.into()
            }
            Peek::String => self.string()?.into(),
            Peek::True | Peek::False => self.jiter.known_bool(kind)?.into(),
            Peek::Null => self.jiter.known_null().map(|()| Value::Null)?,
            // NaN and the infinities have no `Value`. They become null, which is what pandas means by NaN.
            _ => serde_json::from_slice(self.jiter.known_number_bytes(kind)?).unwrap_or_default(),
        })
    }

    /// Text that was cut within an emoji has half of a surrogate pair. `jiter` refuses that, so `serde_json` reads
    /// such a string, and the half becomes U+FFFD.
    fn string(&mut self) -> Result<String, JiterError> {
        use JsonErrorType::{EofWhileParsingString, LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape};
        let start = self.position();
        let error = match self.jiter.known_str() {
            Ok(text) => return Ok(text.into()),
            Err(error) => error,
        };
        let JiterErrorType::JsonError(LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape) = error.error_type
        else {
            return Err(error);
        };
        let mut strings = serde_json::Deserializer::from_slice(&self.text[start..]).into_iter::<Bytes>();
        match strings.next() {
            Some(Ok(wtf8)) => {
                self.base = start + strings.byte_offset();
                self.jiter = Jiter::new(&self.text[self.base..]).with_allow_inf_nan();
                Ok(String::from_utf8_lossy(&wtf8).replace("\u{fffd}\u{fffd}\u{fffd}", "\u{fffd}"))
            }
            Some(Err(cause)) if cause.is_eof() => Err(JiterError {
                error_type: JiterErrorType::JsonError(EofWhileParsingString),
                index: self.text.len() - self.base,
            }),
            _ => Err(error),
        }
    }
}
