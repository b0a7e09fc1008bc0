//! GGUF's header: its metadata, and a record for each tensor.

use std::collections::HashMap;

const MAGIC: &[u8] = b"GGUF";
const VERSION: u32 = 3;
/// The data, and each tensor in it, starts on a multiple of this.
pub const ALIGNMENT: u64 = 32;

// The numbers of the types of values.
const U8: u32 = 0;
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const TEXT: u32 = 8;
const ARRAY: u32 = 9;

/// The value of a key.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Count(u32),
    Number(f32),
    Flag(bool),
    Text(String),
    Bytes(Vec<u8>),
    Flags(Vec<bool>),
    Integers(Vec<i32>),
    Numbers(Vec<f32>),
    Texts(Vec<String>),
}

/// One tensor of the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub name: String,
    /// The inputs come first.
    pub dimensions: Vec<u64>,
    /// ggml's number for its type.
    pub kind: u32,
    /// From the start of the data.
    pub offset: u64,
}

/// The header of a file, with the padding after it.
pub fn header(metadata: &[(String, Entry)], records: &[Record]) -> Vec<u8> {
    fn text(text: &str) -> Vec<u8> {
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    }
    let one = |kind: u32, bytes: &[u8]| [&kind.to_le_bytes(), bytes].concat();
    let many = |kind: u32, count: usize, bytes: &[u8]| {
        [&ARRAY.to_le_bytes()[..], &kind.to_le_bytes(), &(count as u64).to_le_bytes(), bytes].concat()
    };
    let mut bytes = [MAGIC, &VERSION.to_le_bytes()].concat();
    bytes.extend([records.len(), metadata.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    for (key, entry) in metadata {
        bytes.extend(text(key));
        bytes.extend(match entry {
            Entry::Count(count) => one(U32, &count.to_le_bytes()),
            Entry::Number(number) => one(F32, &number.to_le_bytes()),
            Entry::Flag(flag) => one(BOOL, &[u8::from(*flag)]),
            Entry::Text(own) => one(TEXT, &text(own)),
            Entry::Bytes(all) => many(U8, all.len(), all),
            Entry::Flags(all) => many(BOOL, all.len(), bytemuck::cast_slice(all)),
            Entry::Integers(all) => many(I32, all.len(), bytemuck::cast_slice(all)),
            Entry::Numbers(all) => many(F32, all.len(), bytemuck::cast_slice(all)),
            Entry::Texts(all) => many(TEXT, all.len(), &Vec::from_iter(all.iter().flat_map(|own| text(own)))),
        });
    }
    for Record { name, dimensions, kind, offset } in records {
        bytes.extend(text(name));
        bytes.extend(one(dimensions.len() as u32, bytemuck::cast_slice(dimensions)));
        bytes.extend(one(*kind, &offset.to_le_bytes()));
    }
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT as usize), 0);
    bytes
}

/// A header that has been read.
pub struct Header<'a> {
    /// The bytes of each value, without its type or length. Those of an array of texts are left out.
    pub values: HashMap<&'a str, &'a [u8]>,
    pub records: Vec<Record>,
    /// Where the data starts in the file.
    pub data: u64,
}

/// Reads the header of a file, unless it is damaged or of another version.
pub fn parse(file: &[u8]) -> Option<Header<'_>> {
    let mut rest = Cursor(file.strip_prefix(MAGIC)?);
    let (_, tensors, keys) = (rest.u32().filter(|&own| own == VERSION)?, rest.u64()?, rest.u64()?);
    let values = (0..keys).map(|_| Some((rest.text()?, rest.value()?))).collect::<Option<_>>()?;
    let record = |_| {
        let name = rest.text()?.into();
        let dimensions = (0..rest.u32()?).map(|_| rest.u64()).collect::<Option<_>>()?;
        Some(Record { name, dimensions, kind: rest.u32()?, offset: rest.u64()? })
    };
    let records = (0..tensors).map(record).collect::<Option<_>>()?;
    Some(Header { values, records, data: ((file.len() - rest.0.len()) as u64).next_multiple_of(ALIGNMENT) })
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take(8)?.try_into().ok().map(u64::from_le_bytes)
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        self.u64().and_then(|length| self.take(length))
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.counted()?).ok()
    }

    fn value(&mut self) -> Option<&'a [u8]> {
        let (kind, count) = match self.u32()? {
            TEXT => return self.counted(),
            ARRAY => (self.u32()?, self.u64()?),
            kind => (kind, 1),
        };
        match kind {
            TEXT => (0..count).try_for_each(|_| self.counted().map(drop)).map(|()| &[][..]),
            0 | 1 | BOOL => self.take(count),
            2 | 3 => self.take(count.checked_mul(2)?),
            U32 | I32 | F32 => self.take(count.checked_mul(4)?),
            10..=12 => self.take(count.checked_mul(8)?),
            _ => None,
        }
    }
}
