//! A decoder-only language model over the device. Nothing here knows of pruning.

mod activations;
mod attention;
mod backward;
mod block;
mod config;
mod decode;
mod ends;
mod family;
mod fields;
mod loss;
mod mixture;
mod network;
mod norm;
mod pass;
mod rope;
mod sampler;
mod spec;
mod transfer;

pub use activations::{Activations, Inputs};
pub use backward::Gradients;
pub use block::Block;
pub use decode::{Decoder, Decoding};
pub use ends::{Embedder, Head};
pub use loss::{Judgement, Loss, LossGradients, Outcome, Target};
pub use network::{Network, Tape};
pub use norm::NormWeights;
pub use pass::Pass;
pub use rope::Angles;
pub use sampler::Sampler;
pub use spec::{Layer, Site, Spec};
pub use transfer::Transfer;

use crate::device::Arena;
use crate::formats::{Checkpoint, Tokenizer};
use crate::types::{Error, Matrix, Pattern, Result};

/// A checkpoint that has every tensor its config calls for.
pub struct Model<'a> {
    /// The tensors.
    pub checkpoint: &'a Checkpoint,
    /// The architecture.
    pub spec: Spec,
}

impl<'a> Model<'a> {
    /// Refuses a model that cannot be run exactly as its config describes it.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let (folder, spec, arena) = (checkpoint.folder.display(), Self::spec_of(checkpoint)?, &mut Arena::default());
        let check = |(name, place): (String, Matrix)| {
            let tensor = checkpoint.require(&name)?;
            if (tensor.count(), tensor.width()) != (place.rows * place.cols, place.cols) {
                let (found, wanted) = (&tensor.shape, [place.rows, place.cols]);
                return Err(Error::Model(format!(
                    "{name} is {found:?}, but {folder}/config.json makes it {wanted:?}; is that this model's config?"
                )));
            }
            transfer::dtype_of(tensor).map(drop)
        };
        let block = Block::new(arena, &spec);
        (0..spec.blocks).flat_map(|index| block.tensors(&spec, index)).try_for_each(check)?;
        [Embedder::new(arena, &spec, 0).tensors(&spec), Head::new(arena, &spec).tensors(&spec)]
            .into_iter()
            .flatten()
            .try_for_each(check)?;
        if let Some((surplus, _)) =
            block.tensors(&spec, spec.blocks).iter().find(|(name, _)| checkpoint.get(name).is_some())
        {
            return Err(Error::Model(format!(
                "{surplus} is beyond the blocks that {folder}/config.json counts; is that this model's config?"
            )));
        }
        Ok(Self { checkpoint, spec })
    }

    /// What a checkpoint's config describes, whether or not the tensors fit it.
    pub fn spec_of(checkpoint: &Checkpoint) -> Result<Spec> {
        let (folder, config) = (checkpoint.folder.display(), checkpoint.config.as_ref());
        checkpoint.refuse_quantized()?;
        let config =
            config.ok_or_else(|| Error::Model(format!("{folder} has no config.json; name the model's own folder")))?;
        config::parse(config, checkpoint).map_err(|why| Error::Model(format!("{folder}/config.json: {why}")))
    }

    /// Whether all the layers of a site have the pattern of the sparse products.
    pub fn is_two_of_four(&self, block: u64, site: Site) -> bool {
        self.spec.layers(block, site).iter().all(|layer| {
            self.checkpoint
                .get(&layer.name)
                .is_some_and(|tensor| self.checkpoint.has_pattern(tensor, Pattern::TWO_OF_FOUR))
        })
    }

    /// Whether a config names a family of models that can be run.
    pub fn knows_family(config: &serde_json::Map<String, serde_json::Value>) -> bool {
        family::FAMILIES.iter().any(|family| config.get("model_type").is_some_and(|name| name == family.model_type))
    }

    /// The same architecture, with the tensors of a copy that this library wrote.
    pub(crate) fn with<'b>(&self, checkpoint: &'b Checkpoint) -> Model<'b> {
        Model { checkpoint, spec: self.spec.clone() }
    }

    /// Whether a checkpoint comes with both the files that running it takes.
    pub(crate) fn is_described(checkpoint: &Checkpoint) -> bool {
        checkpoint.config.is_some() && Tokenizer::require(&checkpoint.folder).is_ok()
    }

    pub(crate) fn require_tokenizer(&self) -> Result<()> {
        Tokenizer::require(&self.checkpoint.folder)
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::open(&self.checkpoint.folder, self.spec.vocabulary)
    }
}
