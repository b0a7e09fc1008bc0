//! Continues one prompt at a time, with the whole model on the device. The host draws each token, unless that
//! is the likeliest one.

use fastrand::Rng;

use super::decoder::{Decoder, DecoderShape, Weights};
use super::sampling::Sampling;
use crate::device::{Arena, Engine};
use crate::formats::Checkpoint;
use crate::model::{DecodingFormats, KernelPolicy, Network, Spec, Transfer};
use crate::types::Result;

/// The memory to continue one prompt.
pub struct Generator {
    transfer: Transfer,
    /// The model's weights.
    pub network: Network,
    decoder: Decoder,
}

impl Generator {
    /// Plans for prompts of up to `prefill` tokens, and for `seq_len` tokens in all.
    pub fn new(arena: &mut Arena, spec: &Spec, formats: &DecodingFormats, prefill: u64, seq_len: u64) -> Self {
        let shape = DecoderShape { sequences: 1, seq_len, prefill };
        Self {
            network: Network::for_decoding(arena, spec, prefill, formats),
            transfer: Transfer::new(arena),
            decoder: Decoder::new(arena, spec, shape, KernelPolicy::LowLatency),
        }
    }

    /// Loads the model's weights.
    pub fn load(&self, engine: &Engine, checkpoint: &Checkpoint) -> Result<()> {
        self.network.load(engine, self.transfer, checkpoint)
    }

    /// Shows `take` each new token, until that gives false or there are `max_tokens`.
    pub fn run(
        &self,
        engine: &Engine,
        prompt: &[u32],
        max_tokens: u64,
        sampling: Sampling,
        mut take: impl FnMut(u32) -> Result<bool>,
    ) -> Result<()> {
        let session = self.decoder.start(engine, Weights::Resident(&self.network), 1)?;
        let (mut rng, mut logits) = (Rng::with_seed(sampling.seed), Vec::new());
        session.prefill(0, prompt)?;
        if sampling.temperature == 0.0 {
            let first = prompt.len() as u64;
            return session.continue_greedily(first..first + max_tokens, |tokens| take(tokens[0]));
        }
        for written in 0..max_tokens {
            session.fetch_logits(&mut logits)?;
            let token = sampling.draw(&logits[..self.network.spec.vocab_size as usize], &mut rng)?;
            // A GPU works on the next token while this one is shown.
            if written + 1 < max_tokens {
                session.append(&[token], prompt.len() as u64 + written)?;
            }
            if !take(token)? {
                break;
            }
        }
        engine.synchronize()
    }
}
