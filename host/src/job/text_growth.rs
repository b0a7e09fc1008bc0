//! How much own text `--effort max` tunes on.
//!
//! Block tuning overfits the usual text: its KL divergence there ends at half that on held-out text. A job that has minutes
//! to spend therefore writes a multiple of it, and takes fewer epochs.

use super::inputs::Inputs;
use super::machine::Machine;
use super::resume::ResumeState;
use super::settings::Job;
use crate::calibration::{TextBudget, Windows};
use crate::model::Spec;
use crate::types::DType;

/// The most memory for the text's residual stream, which also bounds the time that a wide model adds.
const STREAM_BYTES: u64 = 4 << 30;
const MOST_GROWTH: u64 = 6;

/// The multiple of the usual windows, for a job that prunes and distils. It is 1 if the user has said anything of the text.
pub fn text_growth(job: &Job, inputs: &Inputs, machine: &Machine, spec: &Spec) -> u32 {
    let is_left_open =
        job.calibration.is_empty() && job.samples.is_none() && job.seq_len.is_none() && job.tuning.epochs.is_none();
    if !is_left_open || !machine.device.is_gpu || inputs.source.is_built_in() {
        return 1;
    }
    let usual = TextBudget::usual(true, Windows::usual_length(spec)).sizes().calibration.tokens;
    let workplace = inputs.output.destination.workplace();
    match job.resume.then(|| ResumeState::input_in::<u64>(&workplace, "calibration_tokens")).flatten() {
        // Version 0.3 began such a job with the usual text.
        Some(tokens) if tokens < 2 * usual => 1,
        _ => (STREAM_BYTES / DType::F32.bytes() / spec.stream_width / usual).clamp(1, MOST_GROWTH) as u32,
    }
}
