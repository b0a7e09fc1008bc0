//! One case: running it on a device, and judging what the device left in memory.

use super::image::{Image, places};
use super::oracle::Tolerances;
use crate::device::{Access, Arena, Engine, Op, View};
use crate::types::DType;

/// The random draw that determines a case. Each operation reads the sizes in its own way.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Decides types, layouts, options and values.
    pub seed: u64,
    /// Three sizes, which for a GEMM are M, N and K.
    pub sizes: [u64; 3],
}

/// One operation with its inputs.
pub struct Case {
    pub image: Image,
    pub op: Op,
    /// Whether all inputs are small integers, on which products must be exact.
    pub has_small_integers: bool,
}

impl Case {
    /// Runs the operation on a copy of the image, and returns that copy.
    pub fn run(&self, engine: &mut Engine) -> Result<Image, String> {
        let mut arena = Arena::default();
        let whole = arena.matrix(DType::U8, 1, self.image.len() - Arena::ALIGNMENT).flat();
        let mut after = self.image.clone();
        (|| {
            engine.reserve(&arena)?;
            engine.upload(whole, self.image.contents())?;
            engine.run(self.op)?;
            engine.download(whole, after.contents_mut())
        })()
        .map_err(|error| error.to_string())?;
        Ok(after)
    }

    /// Checks that each output is within its tolerances or else equals `expected`, and that no other byte changed.
    pub fn compare(&self, actual: &Image, expected: &Image, tolerances: &Tolerances) -> Result<(), String> {
        let mut outputs = Vec::new();
        { self.op }.for_each_matrix(|name, matrix, access| {
            outputs.extend((access == Access::Write).then_some((name, *matrix)))
        });
        let mut outside_outputs = actual.clone();
        for (name, matrix) in outputs {
            let intervals = tolerances.iter().find(|(tolerated, _)| *tolerated == name).map(|(_, intervals)| intervals);
            let interval = |(row, col): (u64, u64)| intervals.map(|all| all[(row * matrix.cols + col) as usize]);
            let unspecified = |(row, col): (u64, u64)| matches!(self.op, Op::Gemm(op) if op.lower_only && col > row);
            let mut wrong =
                places(matrix).filter(|&place| !unspecified(place)).filter(|&place| match interval(place) {
                    // The total order tells the zeros apart, and puts NaN outside every interval.
                    Some((low, high)) => {
                        let value = actual.value(matrix, place);
                        value.total_cmp(&low).is_lt() || value.total_cmp(&high).is_gt()
                    }
                    None => !actual.same_as(expected, matrix, place),
                });
            if let Some(place) = wrong.next() {
                let wanted = interval(place)
                    .map_or_else(|| expected.show(matrix, place), |(low, high)| format!("{low:e} to {high:e}"));
                let (count, found) = (1 + wrong.count(), actual.show(matrix, place));
                return Err(format!("{count} of `{name}` differ, first at {place:?}: wanted {wanted}, found {found}"));
            }
            places(matrix).for_each(|place| outside_outputs.set_word(matrix, place, self.image.word(matrix, place)));
        }
        match outside_outputs.contents().iter().zip(self.image.contents()).position(|(now, before)| now != before) {
            Some(offset) => Err(format!("it wrote outside its outputs, at {}", Arena::ALIGNMENT + offset as u64)),
            None => Ok(()),
        }
    }
}
