//! tensorbit-core's mock job: one random tensor with one gradient, into one `.tb` file.

use super::output::{TB_OUTPUT, is_lone_tb};
use super::settings::Job;
use super::validate::validate;
use crate::formats::{Destination, Replace, TbFile, mock_tensor, values};
use crate::journal::{Journal, LayerReport};
use crate::report::Report;
use crate::solvers::{PruneTarget, ehap_host};
use crate::types::{Effort, Error, Event, Format, Method, Observer, Plan, Precision, Result, require};

const MOST_WEIGHTS: u64 = 1 << 28;

/// A mock job whose settings and output are checked.
pub struct MockJob<'a> {
    pub plan: Plan,
    job: &'a Job,
    target: PruneTarget,
    destination: Destination,
    journal: Journal<'a>,
}

impl<'a> MockJob<'a> {
    /// Plans for a tensor of `count` weights.
    pub fn plan(job: &'a Job, count: u64, observer: &'a dyn Observer) -> Result<Self> {
        let (journal, (method, target)) = (Journal::new(observer), validate(job)?);
        require(&[
            (
                matches!(method, Method::Ehap | Method::Magnitude) && job.effort <= Some(Effort::Fast),
                "the mock tensor has no model to run; use --method ehap or magnitude",
            ),
            (
                job.format.is_none_or(|format| format == Format::Tb),
                "the mock tensor is one .tb file; leave out --format",
            ),
        ])?;
        if !(1..=MOST_WEIGHTS).contains(&count) || !job.sparsity.fits(count) {
            return Err(Error::Model(format!(
                "--mock-size is {count}, but must be from 1 to 2^28, in whole groups of {}",
                job.sparsity
            )));
        }
        let output = job.output.clone().unwrap_or(TB_OUTPUT.into());
        let destination =
            Destination::check(&output, Replace::model_if(job.force || is_lone_tb(&output)), job.model.as_slice())?;
        let plan = Plan {
            ranks: 1,
            model: "mock".into(),
            teacher: None,
            output: output.display().to_string(),
            format: Format::Tb,
            device: "cpu".into(),
            device_name: "host".into(),
            sparsity: job.sparsity,
            quantization: None,
            method,
            ehap: Some(target.ehap),
            coring: Some(target.coring),
            reorders_channels: false,
            effort: Effort::Fast,
            tuning: None,
            seed: job.seed,
            parameters: count,
            parameters_to_prune: count,
            layers_to_prune: 1,
            layers_left_dense: Vec::new(),
            own_text: false,
            seq_len: 0,
            calibration_tokens: 0,
            held_out_tokens: 0,
            peak_device_bytes: 0,
            estimate: None,
        };
        observer.notify(Event::Planned(&plan));
        Ok(Self { plan, job, target, destination, journal })
    }

    pub fn execute(self) -> Result<Report> {
        let Self { plan, job, target, destination, mut journal } = self;
        let (count, method) = (plan.parameters, plan.method);
        let (mut weights, gradient) = mock_tensor(count as usize);
        let snapshots = Vec::from_iter((method == Method::Ehap).then_some(gradient));
        let mut fisher: Option<Vec<f32>> = snapshots.first().map(|gradient| gradient.iter().map(|g| g * g).collect());
        for round in 1..=target.ehap.round_count() {
            ehap_host::prune(
                &mut weights,
                fisher.as_deref_mut(),
                &snapshots[..snapshots.len().min(target.ehap.history as usize)],
                &PruneTarget { round, ..target },
            );
        }
        journal.lap("solve");
        let masked = job.sparsity.pattern().and_then(|pattern| {
            Some((pattern, values::mask_of(Precision::F32.stored(), bytemuck::cast_slice(&weights), pattern)?))
        });
        TbFile::new(&weights, job.storage.dtype.unwrap_or(Precision::F32), masked)?.write_to(destination)?;
        journal.lap("write");
        journal.results.layers.push(LayerReport {
            name: plan.model.clone(),
            shape: vec![count],
            method,
            relative_error: None,
        });
        let command = Some(job.command(&plan, None, 0));
        Ok(Report { command, ..Report::new(plan, journal.results) })
    }
}
