//! Puts a whole model on a device, with a KV cache that fits beside it, for `generate` and `serve`.

use std::path::Path;

use super::devices;
use crate::device::{Arena, Engine};
use crate::evaluation::require_finite;
use crate::formats::{Checkpoint, Source};
use crate::inference::{DecoderShape, Generator};
use crate::model::{DecodingFormats, Model, PAGE, WeightFormat};
use crate::types::{DeviceChoice, Error, Level, Observer, Result, human_bytes};

/// Opens a model that is to be run.
pub fn open(name: &Path, observer: &dyn Observer) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(&Source::find(name, observer)?.path)?;
    if let Some(message) = checkpoint.ignored_adapter() {
        observer.say(Level::Warn, message);
    }
    Ok(checkpoint)
}

/// Makes room for a model and its KV cache. `remedy` says what to do if they do not fit.
pub fn reserve(engine: &mut Engine, arena: &Arena, remedy: &str) -> Result<()> {
    if arena.peak() > engine.room() {
        let [needed, room] = [arena.peak(), engine.room()].map(human_bytes);
        return Err(Error::Device(format!("the model and its KV cache need {needed}, but {room} is free; {remedy}")));
    }
    engine.reserve(arena)
}

/// A device, and the formats that a model's weights will have there.
pub struct Loader<'a> {
    pub engine: Engine,
    model: &'a Model<'a>,
    formats: DecodingFormats,
}

impl<'a> Loader<'a> {
    /// With `dense`, every layer is expanded to bf16.
    pub fn new(model: &'a Model, device: DeviceChoice, dense: bool, observer: &dyn Observer) -> Result<Self> {
        require_finite(model.checkpoint)?;
        let engine = devices::open(device, observer)?;
        let formats = match dense {
            true => DecodingFormats::chosen(&model.spec, |_| WeightFormat::Dense),
            false => DecodingFormats::smallest(&model.spec, model.checkpoint, engine.info()),
        };
        Ok(Self { engine, model, formats })
    }

    /// Enough tokens of prompts for a step's GEMMs to reach their speed.
    pub fn usual_chunk_tokens(&self) -> u64 {
        if self.engine.info().is_gpu { 2048 } else { 512 }
    }

    /// Lowers a shape's pages to those that fit beside the model, and its sequences' length to those pages.
    pub fn fit(&self, shape: DecoderShape) -> DecoderShape {
        let spare = self.engine.room().saturating_sub(self.plan(DecoderShape { pages: 0, ..shape }).0.peak());
        // A GPU needs some memory for its kernels and graphs, and the host's is shared with everything else.
        let bytes = if self.engine.info().has_own_memory { spare / 10 * 9 } else { spare / 2 };
        let pages = (bytes / DecoderShape::page_bytes(&self.model.spec).max(1)).clamp(1, shape.pages);
        DecoderShape { pages, seq_len: shape.seq_len.min(pages * PAGE as u64), ..shape }
    }

    /// Loads the weights. `remedy` says what to do if they do not fit.
    pub fn load(mut self, shape: DecoderShape, remedy: &str) -> Result<(Engine, Generator)> {
        let (arena, generator) = self.plan(shape);
        reserve(&mut self.engine, &arena, remedy)?;
        generator.load(&self.engine, self.model.checkpoint)?;
        Ok((self.engine, generator))
    }

    fn plan(&self, shape: DecoderShape) -> (Arena, Generator) {
        let mut arena = Arena::default();
        let generator = Generator::new(&mut arena, &self.model.spec, &self.formats, shape);
        (arena, generator)
    }
}
