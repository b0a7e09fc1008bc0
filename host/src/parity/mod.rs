//! The parity contract: does a device compute what the reference does?
//!
//! A case is an image of a whole arena with one operation in it. Outputs start as poison and the gaps between rows as
//! NaN. Afterwards each output must meet the contract, and every other byte must be unchanged.

mod builder;
mod case;
mod cases;
mod experts;
mod image;
mod mixers;
mod oracle;
mod rounding;
mod shapes;

pub use case::Draw;

use crate::backend::Host;
use crate::backend::reference::Reference;
use crate::device::{Engine, Op};

/// Runs one case of the operation `name`, one of [`Op::NAMES`]. A failure says where and how it differs.
pub fn check(engine: &mut Engine, name: &str, draw: Draw) -> Result<(), String> {
    let case = cases::build(name, draw).ok_or_else(|| format!("{name} has no parity case"))?;
    let tolerances = oracle::tolerances(&case.image, case.op, case.has_small_integers, engine.uses_int16(&case.op));
    let verdict = (|| {
        let actual = case.run(engine)?;
        if tolerances.is_empty() {
            return case.compare(&actual, &case.run(&mut Engine::new(Host::new(Reference)))?, &tolerances);
        }
        case.compare(&actual, &case.image, &tolerances)?;
        if case.run(engine)? == actual { Ok(()) } else { Err("a second run gave other bits".to_owned()) }
    })();
    verdict.map_err(|fault| format!("{name} on {}, {draw:?}: {fault}\n{:?}", engine.info().name, case.op))
}

/// Runs a few cases of every operation, for `doctor`. Returns their number if all pass, and else the first failure.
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
