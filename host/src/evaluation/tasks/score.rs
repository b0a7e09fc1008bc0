//! A model's accuracy on a task.

use serde::{Deserialize, Serialize};

/// How a question is judged, by lm-evaluation-harness's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Metric {
    /// The choice with the highest log-probability is the answer.
    #[serde(rename = "acc")]
    Accuracy,
    /// The same, after each is divided by its choice's length in characters.
    #[serde(rename = "acc_norm")]
    NormalizedAccuracy,
    /// Every token of the target must be the likeliest one. The harness calls this `acc` too.
    #[serde(rename = "greedy")]
    Greedy,
}

/// A model's score on one task. Shares are from 0 to 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskScore {
    /// The stem of its file, or the file's whole name if two have that stem.
    pub name: String,
    /// How it is judged.
    pub metric: Metric,
    /// Its questions.
    pub questions: u64,
    /// The share of right answers.
    pub accuracy: f64,
    /// The standard error of that share.
    pub standard_error: f64,
    /// The accuracy of the reference model, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference_accuracy: Option<f64>,
    /// The share of questions that only one of the two models has right.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flipped: Option<f64>,
}

impl TaskScore {
    /// From whether the model, and any reference, has each question right.
    pub(super) fn new(name: &str, metric: Metric, own: &[bool], reference: Option<&[bool]>) -> Self {
        let questions = own.len() as f64;
        let share = |marks: &[bool]| marks.iter().filter(|&&is_right| is_right).count() as f64 / questions;
        let (accuracy, flips) = (share(own), |other: &[bool]| own.iter().zip(other).filter(|(a, b)| a != b).count());
        Self {
            name: name.into(),
            metric,
            questions: own.len() as u64,
            accuracy,
            standard_error: (accuracy * (1.0 - accuracy) / (questions - 1.0).max(1.0)).sqrt(),
            reference_accuracy: reference.map(share),
            flipped: reference.map(|other| flips(other) as f64 / questions),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_flip_both_ways() {
        let score = TaskScore::new("t", Metric::Accuracy, &[true, true, true, false], Some(&[true, false, true, true]));
        assert_eq!((score.accuracy, score.standard_error), (0.75, 0.25));
        assert_eq!((score.reference_accuracy, score.flipped), (Some(0.75), Some(0.5)));
    }
}
