//! tensorbit's `.tb` file: one tensor and its mask, after a header of 4,096 bytes.

use std::ops::Range;
use std::path::Path;

use super::{Destination, Replace, Tensor, cannot_write, values};
use crate::types::{Error, Pattern, Precision, Real, Result};

pub const MAGIC: &[u8; 4] = b"TB01";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 4096;
/// The header's precision byte is an index into this table.
const PRECISIONS: [Precision; 4] = [Precision::F32, Precision::F16, Precision::Bf16, Precision::F64];

/// A header whose every length and offset was checked against the bytes that follow it.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub precision: Precision,
    /// N and M as stored: 0:0 has no mask, and 4:4 keeps everything.
    pub label: [u32; 2],
    pub count: u64,
    weights: Range<usize>,
    mask: Range<usize>,
}

fn mask_bytes(n: u32, m: u32, count: u64) -> Result<u64, String> {
    match (n, m) {
        (0, 0) => Ok(0),
        _ if n == 0 || n > m || m > tb_kernels::MAX_GROUP => Err(format!("{n}:{m} is no pattern")),
        _ if !count.is_multiple_of(m.into()) => Err(format!("{count} weights are not whole groups of {m}")),
        _ => Ok(count / u64::from(m) * u64::from(m.div_ceil(8))),
    }
}

/// Reads the entry at the start of `bytes`.
pub(super) fn parse(bytes: &[u8]) -> Result<Entry, String> {
    let header = bytes.first_chunk::<HEADER_BYTES>().ok_or("a header is cut short")?;
    let number =
        |at: usize, size: usize| header[at..at + size].iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
    if !header.starts_with(MAGIC) {
        return Err("a header does not open with TB01".into());
    }
    if number(4, 4) != u64::from(VERSION) {
        return Err(format!("it has version {}, and only {VERSION} is known", number(4, 4)));
    }
    let precision = *PRECISIONS.get(usize::from(header[48])).ok_or(format!("{} is no precision", header[48]))?;
    let (label, count) = ([number(8, 4) as u32, number(12, 4) as u32], number(16, 8));
    if mask_bytes(label[0], label[1], count)? != number(24, 8) {
        return Err(format!(
            "a mask of {} bytes does not fit {count} weights at {}:{}",
            number(24, 8),
            label[0],
            label[1]
        ));
    }
    let part = |start: u64, earliest: usize, length: Option<u64>| {
        let end = start.checked_add(length?).filter(|&end| end <= bytes.len() as u64 && start >= earliest as u64)?;
        Some(start as usize..end as usize)
    };
    let weights = part(number(32, 8), HEADER_BYTES, count.checked_mul(precision.bytes() as u64))
        .ok_or("its weights lie outside it")?;
    let mask = if label == [0, 0] {
        Some(weights.end..weights.end)
    } else {
        part(number(40, 8), weights.end, Some(number(24, 8)))
    };
    Ok(Entry { precision, label, count, weights, mask: mask.ok_or("its mask lies outside it")? })
}

/// Reads a file that is one entry and nothing else.
pub(super) fn parse_file(bytes: &[u8]) -> Result<Entry, String> {
    let entry = parse(bytes)?;
    if entry.end() == bytes.len() {
        Ok(entry)
    } else {
        Err("bytes follow its mask; a .tbm needs that extension".into())
    }
}

impl Entry {
    pub fn end(&self) -> usize {
        self.mask.end
    }

    /// Describes the entry as a tensor, given that the entry starts at `offset` in its file.
    pub fn to_tensor(&self, name: String, shape: Vec<u64>, offset: usize) -> Tensor {
        let pattern = Pattern::new(self.label[0], self.label[1]).ok();
        let moved = |part: &Range<usize>| offset + part.start..offset + part.end;
        let (stored, mask) = (self.precision.stored(), pattern.map(|_| moved(&self.mask)));
        Tensor { pattern, mask, ..Tensor::plain(name, stored, shape, 0, moved(&self.weights)) }
    }
}

/// Builds the header of an entry whose weights and mask follow it without padding.
pub(super) fn header(precision: Precision, n: u32, m: u32, weights: &[u8], mask: &[u8]) -> Vec<u8> {
    let mut header = MAGIC.to_vec();
    header.extend([VERSION, n, m].iter().flat_map(|number| number.to_le_bytes()));
    let sizes = [weights.len() / precision.bytes(), mask.len(), HEADER_BYTES, HEADER_BYTES + weights.len()];
    header.extend(sizes.iter().flat_map(|&size| (size as u64).to_le_bytes()));
    header.extend(PRECISIONS.iter().position(|&known| known == precision).map(|code| code as u8));
    header.resize(HEADER_BYTES, 0);
    header
}

/// The contents of a `.tb` file.
///
/// ```
/// use tb_prune_host::{Pattern, Precision, TbFile};
///
/// let file = TbFile::new(&[1.5f32, 0.0, -2.0, 0.0], Precision::Bf16, Some((Pattern::TWO_OF_FOUR, vec![0b0101])))?;
/// let read = TbFile::from_bytes(&file.to_bytes())?;
/// assert_eq!((read.weights::<f64>(), read.mask()), (vec![1.5, 0.0, -2.0, 0.0], &[0b0101][..]));
/// # Ok::<(), tb_prune_host::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TbFile {
    precision: Precision,
    label: [u32; 2],
    weights: Vec<u8>,
    mask: Vec<u8>,
}

impl TbFile {
    /// Weights to store in some precision, with a pattern and its [mask](crate::Mask::to_bytes) if they are pruned.
    pub fn new<T: Real>(weights: &[T], precision: Precision, pruned: Option<(Pattern, Vec<u8>)>) -> Result<Self> {
        let (label, mask) =
            pruned.map_or(([0, 0], Vec::new()), |(pattern, mask)| ([pattern.kept(), pattern.group()], mask));
        match mask_bytes(label[0], label[1], weights.len() as u64).map_err(Error::Usage)? {
            wanted if wanted == mask.len() as u64 => {
                Ok(Self { precision, label, weights: values::encode(precision, weights), mask })
            }
            wanted => Err(Error::Usage(format!("the mask has {} bytes, but {wanted} are needed", mask.len()))),
        }
    }

    /// Parses a whole file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Entry { precision, label, weights, mask, .. } =
            parse_file(bytes).map_err(|why| Error::Model(format!("the .tb file is truncated or damaged: {why}")))?;
        Ok(Self { precision, label, weights: bytes[weights].into(), mask: bytes[mask].into() })
    }

    /// The whole file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let [n, m] = self.label;
        [&header(self.precision, n, m, &self.weights, &self.mask)[..], &self.weights, &self.mask].concat()
    }

    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        let fail = |why: &dyn std::fmt::Display| Error::Model(format!("cannot read {}: {why}", path.display()));
        Self::from_bytes(&std::fs::read(path).map_err(|error| fail(&error))?).map_err(|error| fail(&error))
    }

    /// Writes a file, or replaces one. It takes its name only once it has been read back and compared.
    pub fn write(&self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return Err(Error::Output(format!("{} is a folder; name a file", path.display())));
        }
        self.write_to(Destination::check(path, Replace::File, &[])?)
    }

    pub(crate) fn write_to(&self, destination: Destination) -> Result<()> {
        let mut staged = destination.stage()?;
        let path = staged.new_folder()?.join("tensor.tb");
        std::fs::write(&path, self.to_bytes()).map_err(cannot_write(&path))?;
        if Self::read(&path)? != *self {
            return Err(differs(&path));
        }
        staged.commit(&path)
    }

    /// The type that its weights are stored in.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Its pattern, unless it keeps all weights.
    pub fn pattern(&self) -> Option<Pattern> {
        Pattern::new(self.label[0], self.label[1]).ok()
    }

    /// Its weights, zeros included.
    pub fn weights<T: Real>(&self) -> Vec<T> {
        values::decode(self.precision, &self.weights)
    }

    /// Its mask as stored.
    pub fn mask(&self) -> &[u8] {
        &self.mask
    }
}

pub(super) fn differs(path: &Path) -> Error {
    Error::Output(format!("{} does not read back as it was written; check the disk", path.display()))
}
