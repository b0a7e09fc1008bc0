//! A whole model on the device, with a decoder that is as quick as can be.

use super::decoder::{Decoder, DecoderShape, Weights};
use super::runner::Runner;
use crate::device::{Arena, Engine};
use crate::formats::Checkpoint;
use crate::model::{DecodingFormats, KernelPolicy, Network, Spec, Transfer};
use crate::types::Result;

/// The memory to continue prompts.
pub struct Generator {
    transfer: Transfer,
    /// The model's weights.
    pub network: Network,
    decoder: Decoder,
}

impl Generator {
    /// Plans for a model's spec, in some formats.
    pub fn new(arena: &mut Arena, spec: &Spec, formats: &DecodingFormats, shape: DecoderShape) -> Self {
        Self {
            network: Network::for_decoding(arena, spec, formats),
            transfer: Transfer::new(arena),
            decoder: Decoder::new(arena, spec, shape, KernelPolicy::LowLatency),
        }
    }

    /// Loads the model's weights.
    pub fn load(&self, engine: &Engine, checkpoint: &Checkpoint) -> Result<()> {
        self.network.load(engine, self.transfer, checkpoint)
    }

    /// Starts with a cache that holds nothing.
    pub fn start<'a, T: Sync>(&'a self, engine: &'a Engine) -> Result<Runner<'a, T>> {
        Runner::new(engine, &self.decoder, Weights::Resident(&self.network))
    }
}
