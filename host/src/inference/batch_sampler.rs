//! Samples many sequences of one length at temperature 1, each with the same bits in any batch.

use super::decoder::{Decoder, DecoderShape, Weights};
use super::request::Request;
use super::runner::Runner;
use super::sampling::Sampling;
use crate::device::{Arena, Engine};
use crate::model::{KernelPolicy, Spec};
use crate::types::Result;

/// The memory to sample a batch of sequences.
pub struct BatchSampler(Decoder);

impl BatchSampler {
    /// Plans for up to so many sequences of this length. Their prompts are short, so they are read a token at a time.
    ///
    /// The end token never follows itself. A model that was trained on padded documents would write nothing else after it.
    pub fn new(arena: &mut Arena, spec: &Spec, sequences: u64, seq_len: u64) -> Self {
        let decoder = Decoder::new(arena, spec, DecoderShape::new(sequences, seq_len, 0), KernelPolicy::BatchInvariant);
        Self(match spec.end_token {
            Some(end) => decoder.never_repeating(arena, end),
            None => decoder,
        })
    }

    /// The most sequences in a batch.
    pub fn batch(&self) -> usize {
        self.0.shape.sequences as usize
    }

    /// The tokens in a sequence.
    pub fn seq_len(&self) -> u64 {
        self.0.shape.seq_len
    }

    /// Continues some prompts to the full length, and shows `stepped` how many tokens each step adds. A sequence depends
    /// only on its own prompt and seed. One whose logits overflow repeats its last token.
    pub fn fill(
        &self,
        engine: &Engine,
        weights: Weights,
        sequences: &mut [Vec<u32>],
        seeds: &[u32],
        mut stepped: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let (mut runner, length) = (Runner::new(engine, &self.0, weights)?, self.seq_len() as usize);
        let mut added: usize = sequences.iter().map(Vec::len).sum();
        for (tokens, &seed) in sequences.iter_mut().zip(seeds).filter(|(tokens, _)| tokens.len() < length) {
            let sampling = Sampling { temperature: 1.0, seed: seed.into(), ..Sampling::GREEDY };
            runner.submit(Request { sampling, ..Request::new(tokens.clone(), length - tokens.len()) }, tokens)?;
        }
        while runner.is_busy() {
            runner.step(|tokens, token| {
                match token {
                    Ok(token) => tokens.push(token.id),
                    Err(_) => tokens.resize(length, tokens[tokens.len() - 1]),
                }
                added += 1;
                Ok(())
            })?;
            stepped(std::mem::take(&mut added) as u64)?;
        }
        Ok(())
    }
}
