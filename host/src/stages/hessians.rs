//! The Hessians `XᵀX` of one projection's inputs, one for each expert.

use std::ops::Range;

use tb_kernels::ops::Fill;

use crate::device::{Arena, Collective, Engine, View};
use crate::model::{Inputs, ProjectionSpec};
use crate::solvers::add_to_gram;
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub struct Hessians {
    /// Room for those of some experts, one below another. Only their lower triangles are computed.
    stacked: Matrix,
    /// The experts of the projection, and the first of those that are here.
    experts: u64,
    first: u64,
    /// For each of those, the tokens that are in its Hessian.
    tokens: Vec<u64>,
}

impl Hessians {
    /// Plans those of as many experts as have at most so many values together, and of at least one. They hold no token yet.
    pub fn new(arena: &mut Arena, spec: &ProjectionSpec, most_values: u64) -> Self {
        let count = (most_values / spec.inputs.pow(2)).clamp(1, spec.experts);
        let stacked = arena.matrix(DType::F32, count * spec.inputs, spec.inputs);
        Self { stacked, experts: spec.experts, first: 0, tokens: vec![0; count as usize] }
    }

    /// The experts, in groups that it has room for.
    pub fn groups(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let (all, count) = (self.experts, self.stacked.rows / self.stacked.cols);
        (0..all).step_by(count as usize).map(move |first| first..all.min(first + count))
    }

    /// Starts again with one of those groups, and no token.
    pub fn start(&mut self, group: Range<u64>) {
        (self.first, self.tokens) = (group.start, group.map(|_| 0).collect());
    }

    /// The Hessian of one of the group's experts, and the tokens that are in it.
    pub fn of(&self, expert: u64) -> (Matrix, u64) {
        let (size, index) = (self.stacked.cols, expert - self.first);
        (self.stacked.rows_in(index * size..(index + 1) * size), self.tokens[index as usize])
    }

    /// Adds the inputs that the other ranks have.
    pub fn sum_over_ranks(&mut self, engine: &Engine) -> Result<()> {
        let (experts, counts) = (self.tokens.len(), engine.gather(&self.tokens)?);
        for expert in 0..experts {
            let ((out, own), all) =
                (self.of(self.first + expert as u64), counts[expert..].iter().step_by(experts).sum());
            if own == 0 && all > 0 {
                engine.run(Fill { out, value: 0.0 })?;
            }
            self.tokens[expert] = all;
        }
        engine.exchange([Collective::AllReduce(self.stacked.top(experts as u64 * self.stacked.cols))])
    }

    /// Adds a batch of inputs.
    pub fn add(&mut self, engine: &Engine, inputs: &Inputs) -> Result<()> {
        let group = inputs.expert_rows(engine, self.experts)?.skip(self.first as usize).take(self.tokens.len());
        for (index, rows) in group.enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let (hessian, tokens) = self.of(self.first + index as u64);
            add_to_gram(engine, hessian, inputs.all.rows_in(rows.clone()), tokens == 0)?;
            self.tokens[index] += rows.end - rows.start;
        }
        Ok(())
    }
}
