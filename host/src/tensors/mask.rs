//! Masks, and the layouts in which they are stored.

use tb_kernels::Nm;
use tb_kernels::ops::ApplyMask;

use super::checks::require_same_length;
use super::tensor::Tensor;
use crate::solvers::ranking;
use crate::types::{DType, Error, Pattern, Real, Result};

/// Which weights of a tensor stay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask(Vec<bool>);

impl From<Vec<bool>> for Mask {
    fn from(kept: Vec<bool>) -> Self {
        Self(kept)
    }
}

impl Mask {
    /// For each weight, whether it stays.
    pub fn kept(&self) -> &[bool] {
        &self.0
    }

    /// The number of weights that are dropped.
    pub fn dropped(&self) -> usize {
        self.0.iter().filter(|&&kept| !kept).count()
    }

    /// Stores +0 in the weights that go; the others keep their bits.
    pub fn apply<T: Real>(&self, weights: &mut Tensor<T>) -> Result<()> {
        require_same_length("the mask", self.0.len(), weights.count())?;
        let Some((device, row)) = weights.place() else {
            return weights.edit(|weights| ranking::apply_mask(weights, &self.0));
        };
        device.run(
            |arena| arena.like(row, DType::U8),
            |engine, mask| {
                engine.upload::<u8>(mask, bytemuck::cast_slice(&self.0))?;
                engine.run(ApplyMask { weights: row, mask, pattern: Nm::EACH })
            },
        )
    }

    /// The mask as a `.tb` file stores it: for each group `ceil(M / 8)` bytes, with weight `i` in bit `i mod 8` of byte
    /// `i div 8`.
    pub fn to_bytes(&self, pattern: Pattern) -> Result<Vec<u8>> {
        let byte = |members: &[bool]| members.iter().rfold(0, |byte, &kept| byte << 1 | u8::from(kept));
        Ok(self.groups(pattern)?.flat_map(|group| group.chunks(8).map(byte)).collect())
    }

    /// The metadata of a 2:4 mask for the sparse tensor cores of Ampere and later.
    ///
    /// A group is four bits: the lower of its two kept positions, then the higher. A word holds four groups, the first
    /// in its lowest bits; a last word is filled up with groups that keep positions 0 and 1.
    ///
    /// ```
    /// let mask = tb_prune_host::Mask::from(vec![true, false, true, false, false, true, false, true]);
    /// assert_eq!(mask.to_ampere_metadata()?, [0b0100_0100_1101_1000]);
    /// # Ok::<(), tb_prune_host::Error>(())
    /// ```
    pub fn to_ampere_metadata(&self) -> Result<Vec<u16>> {
        let nibble = |group: &[bool]| {
            (0..4).rev().filter(|&member| group[member]).fold(0, |nibble, member| nibble << 2 | member as u16)
        };
        let nibbles: Vec<u16> = self.groups(Pattern::TWO_OF_FOUR)?.map(nibble).collect();
        Ok(nibbles
            .chunks(4)
            .map(|four| (0..4).map(|group| four.get(group).unwrap_or(&0b0100) << (4 * group)).sum())
            .collect())
    }

    fn groups(&self, pattern: Pattern) -> Result<std::slice::Chunks<'_, bool>> {
        let groups = self.0.chunks(pattern.group() as usize);
        let fits = |group: &[bool]| {
            [group.iter().filter(|&&kept| kept).count(), group.len()]
                == [pattern.kept(), pattern.group()].map(|count| count as usize)
        };
        match groups.clone().position(|group| !fits(group)) {
            Some(group) => Err(Error::Usage(format!("group {group} of the mask is not {pattern}"))),
            None => Ok(groups),
        }
    }
}
