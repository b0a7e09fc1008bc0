//! The Hessians `XᵀX` of one projection's inputs, one for each expert.

use tb_kernels::ops::Fill;

use crate::device::{Arena, Collective, Engine, View};
use crate::model::{Inputs, ProjectionSpec};
use crate::solvers::add_to_gram;
use crate::types::{DType, Matrix, Result};

#[derive(Clone)]
pub struct Hessians {
    /// Those of the experts, one below another. Only their lower triangles are computed.
    stacked: Matrix,
    /// For each expert, the tokens that are in its Hessian.
    tokens: Vec<u64>,
}

impl Hessians {
    /// Plans Hessians that hold no token yet.
    pub fn new(arena: &mut Arena, spec: &ProjectionSpec) -> Self {
        Self {
            stacked: arena.matrix(DType::F32, spec.experts * spec.inputs, spec.inputs),
            tokens: vec![0; spec.experts as usize],
        }
    }

    /// An expert's Hessian, and the tokens that are in it.
    pub fn of(&self, expert: u64) -> (Matrix, u64) {
        let size = self.stacked.cols;
        (self.stacked.rows_in(expert * size..(expert + 1) * size), self.tokens[expert as usize])
    }

    /// Adds the inputs that the other ranks have.
    pub fn sum_over_ranks(&mut self, engine: &Engine) -> Result<()> {
        let (experts, counts) = (self.tokens.len(), engine.gather(&self.tokens)?);
        for expert in 0..experts {
            let ((out, own), all) = (self.of(expert as u64), counts[expert..].iter().step_by(experts).sum());
            if own == 0 && all > 0 {
                engine.run(Fill { out, value: 0.0 })?;
            }
            self.tokens[expert] = all;
        }
        engine.exchange([Collective::AllReduce(self.stacked)])
    }

    /// Adds a batch of inputs.
    pub fn add(&mut self, engine: &Engine, inputs: &Inputs) -> Result<()> {
        let experts = inputs.expert_rows(engine, self.tokens.len() as u64)?;
        for (expert, rows) in (0..).zip(experts).filter(|(_, rows)| !rows.is_empty()) {
            let (hessian, tokens) = self.of(expert);
            add_to_gram(engine, hessian, inputs.all.rows_in(rows.clone()), tokens == 0)?;
            self.tokens[expert as usize] += rows.end - rows.start;
        }
        Ok(())
    }
}
