//! The dense model that a job learns from, where that is not the model that it starts with.

use super::inputs::Inputs;
use crate::journal::Journal;
use crate::model::Model;
use crate::stages::Selection;
use crate::types::{Error, Result};

/// The job's teacher, if it names one. Both models are then run as the teacher's config describes them.
pub fn teacher(Inputs { source, checkpoint, teacher, .. }: &Inputs) -> Result<Option<Model<'_>>> {
    let Some((named, dense)) = teacher else { return Ok(None) };
    let (student, teacher) = (Model::new(checkpoint)?, Model::new(dense)?);
    teacher.require_tokenizer()?;
    let refuse = |why: &str| {
        let remedy = format!("name the dense model that {} was made from", source.label);
        Err(Error::Model(format!("the --teacher {} {why}; {remedy}", named.label)))
    };
    if !teacher.spec.has_shape_of(&student.spec) || Model::with_spec(checkpoint, teacher.spec.clone()).is_err() {
        return refuse("has other tensors than the model");
    }
    if !dense.is_outline && !checkpoint.is_outline && dense.digest() == checkpoint.digest() {
        return refuse("is the model itself");
    }
    Ok(Some(teacher))
}

/// Warns if a pruned model will be its own teacher, since its scores would then hide what pruning has lost.
pub fn note_missing_teacher(inputs: &Inputs, selection: &Selection, journal: &mut Journal) {
    if inputs.teacher.is_some() || !selection.has_pruned_input {
        return;
    }
    let earlier = inputs.earlier_report();
    let original = earlier.map_or("DENSE".into(), |report| report.plan.teacher.unwrap_or(report.plan.model));
    let why = "the model is pruned already, so it learns only from itself, and its scores leave out what pruning lost";
    journal
        .fall_back("teacher", format!("{why}; add --teacher {original}, or go on training it with `tb-prune recover`"));
}
