//! A checkpoint together with the architecture that its config describes.

use super::config;
use super::embedding::Embedder;
use super::head::Head;
use super::memory::BlockLayout;
use super::spec::Spec;
use super::transfer::dtype_of;
use crate::device::Arena;
use crate::formats::{Checkpoint, Tokenizer};
use crate::types::{Error, Matrix, Result};

/// A checkpoint that has every tensor that its config calls for.
pub struct Model<'a> {
    /// The tensors.
    pub checkpoint: &'a Checkpoint,
    /// The architecture.
    pub spec: Spec,
}

impl<'a> Model<'a> {
    /// Refuses a model that cannot be run exactly as its config describes it.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        Self::with_spec(checkpoint, Self::spec_of(checkpoint)?)
    }

    /// Refuses a checkpoint that lacks a tensor of this architecture, or has one of another shape.
    pub fn with_spec(checkpoint: &'a Checkpoint, spec: Spec) -> Result<Self> {
        let (folder, arena) = (checkpoint.folder.display(), &mut Arena::default());
        let check = |(name, wanted): (String, Matrix)| {
            let tensor = checkpoint.require(&name)?;
            if (tensor.count(), tensor.width()) != (wanted.rows * wanted.cols, wanted.cols) {
                let (found, wanted) = (&tensor.shape, [wanted.rows, wanted.cols]);
                return Err(Error::Model(format!(
                    "{name} is {found:?}, but {folder}/config.json makes it {wanted:?}; is that this model's config?"
                )));
            }
            dtype_of(tensor).map(drop)
        };
        let blocks = BlockLayout::DENSE.streamed(arena, &spec);
        blocks.iter().flat_map(|block| block.tensors()).try_for_each(|(name, own)| check((name, own.value)))?;
        Embedder::new(arena, &spec, 0).tensors().chain(Head::new(arena, &spec).tensors()).try_for_each(check)?;

        let (first, next) = (&spec.blocks[0].name, spec.block_name(spec.depth()));
        let mut beyond = blocks[0].tensors().into_iter().map(|(name, _)| name.replacen(first, &next, 1));
        if let Some(surplus) = beyond.find(|name| checkpoint.get(name).is_some_and(|own| !checkpoint.is_unused(own))) {
            return Err(Error::Model(format!(
                "{surplus} is beyond the blocks that {folder}/config.json counts; is that this model's config?"
            )));
        }
        Ok(Self { checkpoint, spec })
    }

    /// What a checkpoint's config describes, whether or not the tensors fit it.
    pub fn spec_of(checkpoint: &Checkpoint) -> Result<Spec> {
        let (folder, config) = (checkpoint.folder.display(), checkpoint.config.as_ref());
        checkpoint.require_plain_weights()?;
        let config =
            config.ok_or_else(|| Error::Model(format!("{folder} has no config.json; name the model's own folder")))?;
        config::parse(config, checkpoint).map_err(|why| Error::Model(format!("{folder}/config.json: {}", why.message)))
    }

    /// Whether a checkpoint's config names a known family and asks for nothing that is not implemented. If such a model
    /// cannot be run, it is damaged.
    pub fn is_supported(checkpoint: &Checkpoint) -> bool {
        let config = checkpoint.config.as_ref().filter(|config| config.contains_key("model_type"));
        config.is_some_and(|config| !config::parse(config, checkpoint).is_err_and(|why| why.is_unsupported))
    }

    /// Whether a checkpoint comes with a config and a tokenizer, which running it takes.
    pub(crate) fn is_described(checkpoint: &Checkpoint) -> bool {
        checkpoint.config.is_some() && Tokenizer::require(&checkpoint.folder).is_ok()
    }

    pub(crate) fn require_tokenizer(&self) -> Result<()> {
        Tokenizer::require(&self.checkpoint.folder)
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::open(&self.checkpoint.folder, self.spec.vocab_size)
    }
}
