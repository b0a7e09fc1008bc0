//! A mixture of experts: the host reads the router's logits and sorts the tokens, so each expert is one product.

use half::bf16;
use tb_kernels::math::exp;
use tb_kernels::ops::{Epilogue, GatherRows, Linear, RowDot};

use super::spec::Experts;
use super::{Block, Gradients, Inputs, Pass, Site, Spec};
use crate::device::{Arena, Engine, View, gemm};
use crate::types::{DType, Matrix, Result};

/// Room to send a batch through the experts. A slot is one token in one of its experts.
#[derive(Clone, Copy)]
pub(super) struct Routes {
    experts: Experts,
    /// The router's input and output.
    pub normed: Matrix,
    logits: Matrix,
    /// For each slot, its token.
    tokens: Matrix,
    /// For each token, its slots and their weights.
    slots: Matrix,
    weights: Matrix,
    /// Of each slot.
    pub outputs: Matrix,
}

/// What the router has decided for a batch.
struct Choices {
    /// For each token, the weight of each expert, had it been chosen.
    shares: Vec<f32>,
    /// For each token, its experts and their slots.
    picks: Vec<(usize, u32)>,
    ends: Vec<u64>,
}

impl Experts {
    fn choose(self, mut shares: Vec<f32>) -> Choices {
        let (mut picks, mut counts, mut ranking) = (Vec::new(), vec![0; self.count as usize], Vec::new());
        for logits in shares.chunks_mut(counts.len()) {
            ranking.clear();
            ranking.extend(0..logits.len());
            let by_logit = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
            ranking.select_nth_unstable_by(self.chosen as usize - 1, by_logit);
            let chosen = &mut ranking[..self.chosen as usize];
            chosen.sort_unstable_by(by_logit);
            let top = logits[chosen[0]];
            logits.iter_mut().for_each(|logit| *logit = exp(*logit - top));
            let total: f32 =
                if self.normalizes { chosen.iter().map(|&expert| logits[expert]).sum() } else { logits.iter().sum() };
            logits.iter_mut().for_each(|share| *share /= total);
            for &expert in &*chosen {
                picks.push((expert, counts[expert]));
                counts[expert] += 1;
            }
        }
        let ends: Vec<u64> =
            counts.iter().scan(0, |end, &count| Some(*end + u64::from(count)).inspect(|&next| *end = next)).collect();
        picks.iter_mut().for_each(|(expert, slot)| *slot += ends[*expert] as u32 - counts[*expert]);
        Choices { shares, picks, ends }
    }
}

impl Routes {
    pub fn new(arena: &mut Arena, spec: &Spec, experts: Experts, tokens: u64) -> Self {
        Self {
            experts,
            normed: arena.matrix(DType::Bf16, tokens, spec.width),
            logits: arena.matrix(DType::F32, tokens, experts.count),
            tokens: arena.matrix(DType::U32, spec.slots(tokens), 1),
            slots: arena.matrix(DType::U32, tokens, experts.chosen),
            weights: arena.matrix(DType::F32, tokens, experts.chosen),
            outputs: arena.matrix(DType::Bf16, spec.slots(tokens), spec.width),
        }
    }

    fn choices(&self, engine: &Engine, tokens: u64) -> Result<Choices> {
        Ok(self.experts.choose(engine.fetch(self.logits.top(tokens))?))
    }

    /// Each pick's token, slot and weight.
    fn each<'a>(&self, choices: &'a Choices) -> impl Iterator<Item = (usize, usize, f32)> + use<'a> {
        let (chosen, count) = (self.experts.chosen as usize, self.experts.count as usize);
        (0..).zip(&choices.picks).map(move |(pick, &(expert, slot))| {
            (pick / chosen, slot as usize, choices.shares[pick / chosen * count + expert])
        })
    }

    /// Routes the tokens, and gives each expert's.
    pub fn share_out(&self, pass: &Pass, block: &Block, normed: Matrix) -> Result<Inputs> {
        let (engine, count) = (pass.engine, normed.rows);
        pass.multiply(Linear {
            input: normed,
            weights: block.router,
            indices: Matrix::ABSENT,
            out: self.logits.top(count),
            accumulate: false,
        })?;
        let choices = self.choices(engine, count)?;
        let mut tokens = vec![0; choices.picks.len()];
        self.each(&choices).for_each(|(token, slot, _)| tokens[slot] = token as u32);
        let (slots, weights): (Vec<u32>, Vec<f32>) =
            self.each(&choices).map(|(_, slot, weight)| (slot as u32, weight)).unzip();
        let [picks, out] =
            [self.tokens, pass.activations.inputs[Site::MlpIn as usize]].map(|all| all.top(tokens.len() as u64));
        engine.upload(picks, &tokens)?;
        engine.upload(self.slots.top(count), &slots)?;
        engine.upload(self.weights.top(count), &weights)?;
        engine.run(GatherRows { table: normed, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: false })?;
        Ok(Inputs { all: out, ends: choices.ends })
    }

    /// Adds the experts' outputs to the residual stream.
    pub fn combine(&self, engine: &Engine, out: Matrix) -> Result<()> {
        let [picks, weights] = [self.slots, self.weights].map(|all| all.top(out.rows));
        engine.run(GatherRows { table: self.outputs, picks, weights, out, scale: 1.0, accumulate: true })
    }

    /// The backward pass of [`Self::combine`]: gives the gradients of the experts' outputs, and leaves that of the
    /// router's logits.
    pub fn spread_gradient(&self, engine: &Engine, gradients: &Gradients, tokens: u64) -> Result<Inputs> {
        let (choices, experts) = (self.choices(engine, tokens)?, self.experts.count as usize);
        let mut weights = vec![0.0; choices.picks.len()];
        self.each(&choices).for_each(|(_, slot, weight)| weights[slot] = weight);
        let [picks, by_slot, outputs, out] =
            [self.tokens, gradients.by_slot, self.outputs, gradients.spare].map(|all| all.top(weights.len() as u64));
        engine.upload(by_slot, &weights)?;
        engine.run(GatherRows {
            table: gradients.rounded,
            picks,
            weights: by_slot,
            out,
            scale: 1.0,
            accumulate: false,
        })?;
        // Each weight times its own gradient, which is all that a softmax's backward pass needs.
        engine.run(RowDot { a: out, b: outputs, out: by_slot })?;
        let (pulls, mut slopes) = (engine.fetch::<f32>(by_slot)?, Vec::new());
        for (picks, shares) in choices.picks.chunks(self.experts.chosen as usize).zip(choices.shares.chunks(experts)) {
            let (total, first) = (picks.iter().map(|&(_, slot)| pulls[slot as usize]).sum::<f32>(), slopes.len());
            slopes.extend(shares.iter().map(|share| if self.experts.normalizes { 0.0 } else { -share * total }));
            picks
                .iter()
                .for_each(|&(expert, slot)| slopes[first + expert] = pulls[slot as usize] - shares[expert] * total);
        }
        engine.upload(
            gradients.logits.top(tokens),
            &slopes.into_iter().map(|slope| bf16::from_f32(slope).to_bits()).collect::<Vec<_>>(),
        )?;
        Ok(Inputs { all: out, ends: choices.ends })
    }

    /// The backward pass of [`Self::share_out`], from the gradients of the experts' inputs to that of the norm's output.
    pub fn gather_gradient(
        &self,
        engine: &Engine,
        block: &Block,
        gradients: &Gradients,
        table: Matrix,
        out: Matrix,
    ) -> Result<()> {
        let [d_logits, normed, picks] = [gradients.logits, self.normed, self.slots].map(|all| all.top(out.rows));
        engine.run(gemm(gradients.block.router, Epilogue::Assign, d_logits.transposed(), normed))?;
        engine.run(gemm(out, Epilogue::Assign, d_logits, block.router))?;
        engine.run(GatherRows { table, picks, weights: Matrix::ABSENT, out, scale: 1.0, accumulate: true })
    }
}
