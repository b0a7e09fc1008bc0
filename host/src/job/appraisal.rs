//! What is measured of a job's result beside its perplexity, and the verdict on it.

use super::layout::Layout;
use super::recipe::Recipe;
use crate::device::Engine;
use crate::evaluation::{Evidence, Gate, Making, Questions, TaskScore, Tasks, Verdict};
use crate::formats::Checkpoint;
use crate::journal::{Completion, Journal};
use crate::model::Model;
use crate::report::{Report, Speeds};
use crate::types::{Result, Sparsity};

/// Measures the dense model and a result in the job's memory, all of which it overwrites.
pub struct Appraisal<'a> {
    pub engine: &'a Engine,
    pub layout: &'a Layout<'a>,
    pub dense: &'a Model<'a>,
    pub result: &'a Checkpoint,
}

impl Appraisal<'_> {
    pub fn task_scores(&self, tasks: &Tasks, journal: &mut Journal) -> Result<Vec<TaskScore>> {
        let Some(scorer) = &self.layout.scorer else { return Ok(Vec::new()) };
        let run = |checkpoint| scorer.run(self.engine, checkpoint, journal.observer);
        let scores = tasks.mark(&run(self.result)?, Some(&run(self.dense.checkpoint)?));
        journal.lap("tasks");
        Ok(scores)
    }

    /// Records both models' completions and gives their speeds, if each fits whole in the memory that the job has anyway.
    pub fn complete(&self, journal: &mut Journal) -> Result<Option<Speeds>> {
        let (questions, mut answers) = (Questions::fixed(self.dense)?, Vec::new());
        for checkpoint in [self.dense.checkpoint, self.result] {
            let mut arena = self.layout.empty.clone();
            let generator = questions.plan(&mut arena, self.engine.info(), &self.dense.spec, checkpoint);
            if arena.peak() > self.layout.arena.peak() {
                return Ok(None);
            }
            answers.push(questions.ask(self.engine, &generator, checkpoint, journal.observer)?);
        }
        let completion = |(index, (prompt, _)): (usize, &(String, _))| {
            let [dense, pruned] = [0, 1].map(|model| answers[model].texts[index].clone());
            Completion { prompt: prompt.clone(), dense, pruned }
        };
        journal.results.completions = questions.prompts.iter().enumerate().map(completion).collect();
        journal.lap("score");
        Ok(answers[0]
            .tokens_per_second
            .zip(answers[1].tokens_per_second)
            .map(|(dense, result)| Speeds { dense, result }))
    }
}

/// Adds the verdict and the gate's outcome to a report that has its scores.
pub fn judge(report: &mut Report, Recipe { job, inputs, selection, .. }: &Recipe) {
    let evidence = Evidence {
        kl: report.kl,
        kl_p99: report.kl_p99,
        has_collapsed: report.collapse().is_some(),
        tasks: &report.task_scores,
    };
    let (plan, is_named) = (&report.plan, !inputs.source.is_built_in());
    let making = Making {
        dense: plan.teacher.as_deref().or(is_named.then_some(&plan.model)),
        result: &plan.output,
        is_pruned: plan.sparsity != Sparsity::Dense || inputs.teacher.is_some() && selection.has_pruned_input,
        weights: plan.quantization.map(|own| own.weights),
        size: job.size,
        effort: Some(plan.effort),
    };
    let mut verdict = Verdict::new(&evidence, &making);
    if selection.has_pruned_input && inputs.teacher.is_none() {
        verdict.summary += " The source stood for the dense model, so what its own pruning lost is not counted.";
    }
    (report.verdict, report.gate) = (Some(verdict), Gate::judge(job.max_kl, report.kl));
}
