//! The parity contract: does a device compute what the reference does?
//!
//! A case is an image of a whole arena with one operation in it. Outputs start as poison and the gaps between rows as
//! NaN. Afterwards each output must meet the contract, and every other byte must be unchanged.

mod builder;
mod cases;
mod image;
mod oracle;
mod shapes;

use image::Image;

use crate::backend::Host;
use crate::backend::reference::Reference;
use crate::device::{Access, Arena, Engine, Op, View};
use crate::types::{DType, Matrix};

/// What decides a case. Each operation reads the sizes in its own way.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Decides types, layouts, options and values.
    pub seed: u64,
    /// Rows, columns and depth, or the like.
    pub sizes: [u64; 3],
}

/// The bounds of each element of an output, row by row.
type Intervals = Vec<(f32, f32)>;

/// For the outputs that need not equal the reference's, by the name of their argument.
type Tolerances = Vec<(&'static str, Intervals)>;

/// One operation with its inputs.
struct Case {
    image: Image,
    op: Op,
    tolerated: Tolerances,
}

/// Runs one case of the operation `name`, one of [`Op::NAMES`]. A failure says where and how it differs.
pub fn check(engine: &mut Engine, name: &str, draw: Draw) -> Result<(), String> {
    let case = cases::build(name, draw).ok_or_else(|| format!("{name} has no parity case"))?;
    let verdict = (|| {
        let actual = case.run(engine)?;
        if case.tolerated.is_empty() {
            return case.compare(&actual, &case.run(&mut Engine::new(Host::new(Reference)))?);
        }
        case.compare(&actual, &case.image)?;
        if case.run(engine)? == actual { Ok(()) } else { Err("a second run gave other bits".to_owned()) }
    })();
    verdict.map_err(|fault| format!("{name} on {}, {draw:?}: {fault}\n{:?}", engine.info().name, case.op))
}

/// A few cases of every operation, for `doctor`. Gives the number that passed, which is all, or the first failure.
pub fn quick_check(engine: &mut Engine) -> Result<usize, String> {
    let draws = [[0, 5, 3], [1, 1, 1], [33, 132, 70], [136, 264, 72], [131, 67, 129]];
    let mut passed = 0;
    for name in Op::NAMES {
        for (seed, sizes) in (0..15).zip(draws.into_iter().cycle()) {
            check(engine, name, Draw { seed, sizes })?;
            passed += 1;
        }
    }
    Ok(passed)
}

impl Case {
    fn run(&self, engine: &mut Engine) -> Result<Image, String> {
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

    fn compare(&self, actual: &Image, expected: &Image) -> Result<(), String> {
        let mut outputs = Vec::new();
        { self.op }.for_each_matrix(|name, matrix, access| {
            outputs.extend((access == Access::Write).then_some((name, *matrix)))
        });
        let mut outside_outputs = actual.clone();
        for (name, matrix) in outputs {
            let intervals =
                self.tolerated.iter().find(|(tolerated, _)| *tolerated == name).map(|(_, intervals)| intervals);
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

fn places(matrix: Matrix) -> impl Iterator<Item = (u64, u64)> {
    (0..matrix.rows).flat_map(move |row| (0..matrix.cols).map(move |col| (row, col)))
}
