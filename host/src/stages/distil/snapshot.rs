//! Distillation's state on disk: a line of JSON, then each parameter's weights, optimizer state and mask as the
//! device has them.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::student::Student;
use crate::device::{Engine, View};
use crate::formats::{cannot_write, replace_file};
use crate::journal::Curve;
use crate::solvers::TrainedTensor;
use crate::types::{Error, Matrix, Result};

/// How far distillation has come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// The round of text. Round 0 is the calibration text.
    pub round: u64,
    /// The tokens that the round has, and those of them that are done.
    pub round_tokens: u64,
    pub done_in_round: u64,
    /// The tokens that are done in all rounds.
    pub tokens: u64,
    pub seconds: f64,
    /// The progress bar's count, which also spaces the curve's points.
    #[serde(default)]
    pub tick: u64,
    /// The tokens of all rounds after the first, and the seconds that it took to write or to read them.
    #[serde(default)]
    pub fresh_tokens: u64,
    #[serde(default)]
    pub fresh_seconds: f64,
    /// A hash of those tokens, if they came from files.
    #[serde(default)]
    pub fresh_hash: u64,
}

/// The file has the version of the `resume.json` beside it.
#[derive(Serialize, Deserialize)]
struct Header {
    position: Position,
    scales_and_steps: Vec<(f64, i32)>,
    /// The report's curve so far, which `resume.json` does not get until the stage ends.
    #[serde(default)]
    curve: Option<Curve>,
    /// It is absent if the masks are those of the stage's input, and then the file has none.
    #[serde(default)]
    are_masks_moving: Option<bool>,
}

/// A tensor's matrices in the file.
fn stored(tensor: &TrainedTensor, has_masks: bool) -> impl Iterator<Item = Matrix> + use<> {
    tensor.matrices().chain(Some(tensor.mask).filter(|mask| has_masks && mask.is_present()))
}

/// All ranks call it together, and rank 0 writes the state of them all.
pub fn save(engine: &Engine, path: &Path, position: Position, curve: Option<&Curve>, student: &Student) -> Result<()> {
    if engine.rank().index > 0 {
        student.visit(engine, |_| Ok(()))?;
        // No rank may leave before rank 0 has the whole state.
        return engine.barrier();
    }
    let header = Header {
        position,
        scales_and_steps: student.tensors().map(|own| (own.scale, own.steps)).collect(),
        curve: curve.cloned(),
        are_masks_moving: Some(student.tensors().any(|own| own.learns_mask)),
    };
    replace_file(path, |file| {
        let mut bytes = serde_json::to_vec(&header).map_err(|error| Error::Internal(error.to_string()))?;
        file.write_all(&bytes).and_then(|()| file.write_all(b"\n")).map_err(cannot_write(path))?;
        student.visit(engine, |group| {
            group.tensors().flat_map(|own| stored(own, true)).try_for_each(|matrix| {
                bytes.resize(matrix.bytes(), 0);
                engine.download(matrix, &mut bytes)?;
                file.write_all(&bytes).map_err(cannot_write(path))
            })
        })
    })?;
    engine.barrier()
}

pub fn restore(engine: &Engine, path: &Path, student: &mut Student) -> Result<(Position, Option<Curve>)> {
    let damaged = |why: &dyn std::fmt::Display| {
        Error::Output(format!("cannot resume from {}: {why}; remove it to distil from the start", path.display()))
    };
    let (mut file, mut bytes) = (BufReader::new(File::open(path).map_err(|error| damaged(&error))?), Vec::new());
    file.read_until(b'\n', &mut bytes).map_err(|error| damaged(&error))?;
    let header: Header = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
    if header.scales_and_steps.len() != student.tensors().count() {
        return Err(damaged(&"it is another model's"));
    }
    if header.are_masks_moving != Some(true) {
        student.freeze_masks();
    }
    let mut saved = header.scales_and_steps.into_iter();
    student.edit(engine, |own| {
        (own.scale, own.steps) = saved.next().unwrap_or_default();
        stored(own, header.are_masks_moving.is_some()).try_for_each(|matrix| {
            bytes.resize(matrix.bytes(), 0);
            file.read_exact(&mut bytes).map_err(|error| damaged(&error))?;
            engine.upload(matrix, &bytes)
        })
    })?;
    Ok((header.position, header.curve))
}
