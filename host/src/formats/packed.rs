//! The packed format: safetensors in which an N:M layer is its kept values, and the place of each in its group.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use rayon::prelude::*;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::hf_writer::{convert, write_index, write_side_files};
use super::shard::{Shard, lay_out};
use super::tensor::Encoding;
use super::{Checkpoint, Tensor, cannot_write};
use crate::types::{Error, Pattern, Precision, Result};

const VERSION: u64 = 1;
/// In a file's metadata.
const KEY: &str = "tb_prune_packed";
/// Other tools must not take such a file for a model with some weights missing, so it has another name.
const ENDINGS: [&str; 2] = [".safetensors", ".packed.safetensors"];
pub const INDEX: &str = "model.packed.safetensors.index.json";

#[derive(Serialize, Deserialize)]
struct Description {
    version: u64,
    tensors: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    shape: Vec<u64>,
    pattern: Pattern,
    transposed: bool,
}

/// The sizes of one packed tensor.
#[derive(Clone, Copy)]
pub struct Layout {
    rows: usize,
    groups: usize,
    kept: usize,
    group: usize,
    /// Of a value in bytes, and of an index in bits.
    size: usize,
    bits: usize,
}

impl Layout {
    pub fn of(tensor: &Tensor, pattern: Pattern) -> Self {
        let (width, group) = (tensor.width() as usize, pattern.group() as usize);
        let (size, bits) = (tensor.stored.bitsize() / 8, group.next_power_of_two().ilog2() as usize);
        Self {
            rows: tensor.count() as usize / width.max(1),
            groups: width / group,
            kept: pattern.kept() as usize,
            group,
            size,
            bits,
        }
    }

    /// The bytes of a row: dense, of its values, and of its indices.
    fn row_bytes(self) -> [usize; 3] {
        let values = self.groups * self.kept;
        [self.groups * self.group * self.size, values * self.size, (values * self.bits).div_ceil(8)]
    }

    /// Of the values and the indices together, if that is less than the dense tensor takes.
    pub fn bytes(self) -> Option<u64> {
        let [dense, values, indices] = self.row_bytes();
        (values + indices < dense).then_some((self.rows * (values + indices)) as u64)
    }

    /// Of the values and of the indices.
    fn shapes(self) -> [Vec<u64>; 2] {
        [self.groups * self.kept, self.row_bytes()[2]].map(|cols| vec![self.rows as u64, cols as u64])
    }

    /// Calls `work` with sizes that the compiler knows if they are the usual ones.
    #[inline(always)]
    fn specialized<T>(self, mut work: impl FnMut(Self) -> T) -> T {
        match self {
            Self { kept: 2, group: 4, size: 2, .. } => work(Self { kept: 2, group: 4, size: 2, bits: 2, ..self }),
            _ => work(self),
        }
    }

    #[inline(always)]
    fn index(self, indices: &[u8], slot: usize) -> usize {
        let (byte, shift) = (slot * self.bits / 8, slot * self.bits % 8);
        let next = if 8 % self.bits == 0 { 0 } else { indices.get(byte + 1).copied().unwrap_or(0) };
        (usize::from(indices[byte]) | usize::from(next) << 8) >> shift & ((1 << self.bits) - 1)
    }

    /// Whether the indices of every group rise, and stay inside it.
    fn is_sound(self, indices: &[u8]) -> bool {
        indices.par_chunks(self.row_bytes()[2]).all(|row| {
            self.specialized(
                #[inline(always)]
                |this| {
                    let bound = |slot: usize| {
                        if (slot + 1).is_multiple_of(this.kept) { this.group } else { this.index(row, slot + 1) }
                    };
                    (0..this.groups * this.kept)
                        .fold(true, |is_sound, slot| is_sound & (this.index(row, slot) < bound(slot)))
                },
            )
        })
    }

    pub(super) fn unpack(self, values: &[u8], indices: &[u8]) -> Vec<u8> {
        let [dense_row, value_row, index_row] = self.row_bytes();
        let mut dense = vec![0; self.rows * dense_row];
        let rows = dense.par_chunks_mut(dense_row).zip(values.par_chunks(value_row).zip(indices.par_chunks(index_row)));
        rows.for_each(|(dense, (values, indices))| {
            self.specialized(
                #[inline(always)]
                |this| {
                    for (slot, value) in values.chunks_exact(this.size).enumerate() {
                        dense[(slot / this.kept * this.group + this.index(indices, slot)) * this.size..][..this.size]
                            .copy_from_slice(value);
                    }
                },
            );
        });
        dense
    }

    /// A group with too few non-zeros keeps its negative zeros, and then its first others.
    fn pack(self, dense: &[u8]) -> [Vec<u8>; 2] {
        let [dense_row, value_row, index_row] = self.row_bytes();
        let (mut values, mut indices) = (vec![0; self.rows * value_row], vec![0; self.rows * index_row]);
        let rows =
            dense.par_chunks(dense_row).zip(values.par_chunks_mut(value_row).zip(indices.par_chunks_mut(index_row)));
        rows.for_each(|(dense, (values, indices))| {
            self.specialized(
                #[inline(always)]
                |this| {
                    for (number, group) in dense.chunks_exact(this.group * this.size).enumerate() {
                        let mut mask = this.choose(group);
                        for slot in number * this.kept..(number + 1) * this.kept {
                            let (member, bit) = (mask.trailing_zeros() as usize, slot * this.bits);
                            mask &= mask - 1;
                            values[slot * this.size..][..this.size]
                                .copy_from_slice(&group[member * this.size..][..this.size]);
                            let pair = ((member << (bit % 8)) as u16).to_le_bytes();
                            indices[bit / 8..].iter_mut().zip(pair).for_each(|(byte, bits)| *byte |= bits);
                        }
                    }
                },
            );
        });
        [values, indices]
    }

    #[inline(always)]
    fn choose(self, group: &[u8]) -> u32 {
        let members = |top_bits: u8| {
            let is_set = |value: &[u8]| {
                value[..self.size - 1].iter().fold(value[self.size - 1] & top_bits, |any, byte| any | byte) != 0
            };
            group.chunks_exact(self.size).rfold(0u32, |mask, value| mask << 1 | u32::from(is_set(value)))
        };
        let mut mask = members(0x7f);
        while (mask.count_ones() as usize) < self.kept {
            let free = Some(members(0xff) & !mask).filter(|&signed| signed != 0).unwrap_or(!mask);
            mask |= 1 << free.trailing_zeros();
        }
        mask
    }
}

fn part_names(name: &str) -> [String; 2] {
    ["values", "indices"].map(|part| format!("{name}.{part}"))
}

/// If a shard is packed, gives the tensors that its own stand for, and makes it describe their plain copy.
pub(super) fn read(shard: &mut Shard, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let Some(description) = shard.metadata.remove(KEY) else { return Ok(tensors) };
    let damaged = |why: String| Error::Model(format!("{} is damaged: {why}; write it again", shard.path.display()));
    let description: serde_json::Value =
        serde_json::from_str(&description).map_err(|error| damaged(error.to_string()))?;
    if let Some(version) = description["version"].as_u64().filter(|&version| version > VERSION) {
        return Err(Error::Model(format!("{} is packed in version {version}; upgrade tb-prune", shard.path.display())));
    }
    let description: Description = serde_json::from_value(description).map_err(|error| damaged(error.to_string()))?;
    let mut by_name: HashMap<_, _> = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
    let mut tensors = Vec::new();
    for (name, Entry { shape, pattern, transposed }) in description.tensors {
        let [Some(values), Some(indices)] = part_names(&name).map(|part| by_name.remove(&part)) else {
            return Err(damaged(format!("{name} lacks its values or its indices")));
        };
        let count = shape
            .iter()
            .try_fold(1u64, |count, &side| count.checked_mul(side))
            .filter(|count| (1..1 << 48).contains(count));
        let encoding = Encoding::Packed(indices.range.clone());
        let tensor =
            Tensor { name, shape, pattern: Some(pattern), is_transposed: transposed, encoding, ..values.clone() };
        let is_matrix = count.is_some()
            && tensor.shape.len() >= 2
            && tensor.precision().is_some()
            && pattern.divides(tensor.width());
        let layout = is_matrix.then(|| Layout::of(&tensor, pattern));
        match layout.filter(|layout| layout.shapes() == [values.shape, indices.shape] && indices.stored == Dtype::U8) {
            None => return Err(damaged(format!("the parts of {} do not fit its shape and pattern", tensor.name))),
            Some(layout) if !layout.is_sound(&shard.map[indices.range]) => {
                return Err(damaged(format!("the indices of {} do not rise within their groups", tensor.name)));
            }
            Some(_) => tensors.push(tensor),
        }
    }
    tensors.extend(by_name.into_values());
    tensors.sort_by(|a, b| (a.range.start, &a.name).cmp(&(b.range.start, &b.name)));
    shard.name = shard.name.replace(ENDINGS[1], ENDINGS[0]);
    Ok(tensors)
}

/// Fills a folder with the shards of a checkpoint, and gives the number of tensors that were packed. `pattern_of`
/// tells which are N:M.
pub fn write(
    source: &Checkpoint,
    folder: &Path,
    precision: Option<Precision>,
    pattern_of: impl Fn(&Tensor) -> Option<Pattern>,
) -> Result<usize> {
    let (mut packed, mut total_bytes, file_name) = (0, 0, |shard: &Shard| shard.name.replace(ENDINGS[0], ENDINGS[1]));
    for (number, shard) in source.shards.iter().enumerate() {
        let (mut description, mut parts, mut plans) =
            (Description { version: VERSION, tensors: BTreeMap::new() }, Vec::new(), Vec::new());
        for tensor in source.tensors().iter().filter(|tensor| tensor.shard == number) {
            let copy = Tensor { stored: tensor.stored_as(precision), ..tensor.clone() };
            let is_free =
                tensor.is_weight_matrix() && part_names(&tensor.name).iter().all(|part| source.get(part).is_none());
            let packing =
                is_free.then(|| pattern_of(tensor)).flatten().map(|pattern| (pattern, Layout::of(&copy, pattern)));
            let packing =
                packing.filter(|&(pattern, layout)| layout.bytes().is_some() && source.has_pattern(tensor, pattern));
            if let Some((pattern, layout)) = packing {
                let ([values, indices], [value_shape, index_shape]) = (part_names(&copy.name), layout.shapes());
                parts.extend([(values, copy.stored, value_shape), (indices, Dtype::U8, index_shape)]);
                description
                    .tensors
                    .insert(copy.name, Entry { shape: copy.shape, pattern, transposed: copy.is_transposed });
            } else {
                parts.push((copy.name, copy.stored, copy.shape));
            }
            plans.push((tensor, packing.map(|(_, layout)| layout)));
        }
        packed += description.tensors.len();
        let mut metadata = shard.metadata.clone();
        metadata.insert(KEY.into(), serde_json::json!(description).to_string());
        let ((header, places), path) = (lay_out(&metadata, &parts), folder.join(file_name(shard)));
        total_bytes += places.iter().map(|place| place.end - place.start).sum::<u64>();
        let mut file = File::create(&path).map_err(cannot_write(&path))?;
        let mut starts = [0].into_iter().chain(places.into_iter().map(|place| place.start));
        let mut put = |bytes: &[u8]| {
            file.seek(SeekFrom::Start(starts.next().unwrap_or_default()))
                .and_then(|_| file.write_all(bytes))
                .map_err(cannot_write(&path))
        };
        put(&header)?;
        for (tensor, layout) in plans {
            let rows = source.bytes(tensor);
            let rows = convert(tensor, &rows, precision)?;
            match layout {
                Some(layout) => layout.pack(&rows).iter().try_for_each(|part| put(part))?,
                None if tensor.is_transposed => {
                    put(&Tensor { stored: tensor.stored_as(precision), ..tensor.clone() }.turned(&rows, false))?
                }
                None => put(&rows)?,
            }
        }
    }
    write_index(source, &folder.join(INDEX), total_bytes, file_name)?;
    write_side_files(source, folder, precision).map(|()| packed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_and_type_comes_back_bit_for_bit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (group, dtype) in
            (2..=32).flat_map(|group| [Dtype::BF16, Dtype::F32, Dtype::F64].map(|dtype| (group, dtype)))
        {
            let (pattern, size) = (Pattern::new(rng.u32(1..group), group).unwrap(), dtype.bitsize() / 8);
            let mut dense = vec![0; 9 * group as usize * size];
            for members in dense.chunks_mut(group as usize * size) {
                let count = rng.usize(..=pattern.kept() as usize);
                // Ordinary values, and negative zeros.
                rng.choose_multiple(members.chunks_mut(size), count)
                    .into_iter()
                    .for_each(|value| value[size - 1] = [0x3f, 0x80][rng.usize(..2)]);
            }
            let layout =
                Layout::of(&Tensor::plain(String::new(), dtype, vec![3, 3 * u64::from(group)], 0, 0..0), pattern);
            let [values, indices] = layout.pack(&dense);
            assert!(layout.is_sound(&indices) && layout.unpack(&values, &indices) == dense, "{pattern} {dtype:?}");
        }
    }

    #[test]
    fn two_of_four_has_the_indices_of_the_tensor_cores() {
        let layout = Layout::of(&Tensor::plain(String::new(), Dtype::BF16, vec![1, 8], 0, 0..0), Pattern::TWO_OF_FOUR);
        assert_eq!(
            layout.pack(bytemuck::cast_slice(&[1u16, 0, 2, 0, 0, 3, 0, 4])),
            [vec![1, 0, 2, 0, 3, 0, 4, 0], vec![0b1101_1000]]
        );
        assert_eq!((layout.bytes(), layout.is_sound(&[0b1101_0010])), (Some(9), false));
    }
}
