//! A decoder-only language model over the device. Nothing here knows of pruning.

mod backward;
mod block;
mod config;
mod decode;
mod ends;
mod loss;
mod network;
mod rope;
mod spec;
mod transfer;

pub use backward::Gradients;
pub use block::{Activations, Block, Pass};
pub use decode::Decoder;
pub use ends::{Embedder, Head};
pub use loss::{Loss, LossGradients, Target};
pub use network::{Network, Tape};
pub use rope::Angles;
pub use spec::{Layer, Site, Spec};
pub use transfer::Transfer;

use crate::formats::{Checkpoint, Tokenizer};
use crate::types::{Error, Result};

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
        let folder = checkpoint.folder.display();
        let config = checkpoint.config.as_ref();
        let config =
            config.ok_or_else(|| Error::Model(format!("{folder} has no config.json; name the model's own folder")))?;
        let spec = config::parse(config, |name| checkpoint.get(name).is_some())
            .map_err(|why| Error::Model(format!("{folder}/config.json: {why}")))?;
        for (name, shape) in spec.tensors() {
            let tensor = checkpoint.require(&name)?;
            if tensor.shape != shape {
                let found = &tensor.shape;
                return Err(Error::Model(format!(
                    "{name} is {found:?}, but {folder}/config.json makes it {shape:?}; is that this model's config?"
                )));
            }
            transfer::dtype_of(tensor)?;
        }
        let surplus = spec.gain_name(spec.blocks, 0);
        if checkpoint.get(&surplus).is_some() {
            return Err(Error::Model(format!(
                "{surplus} is beyond num_hidden_layers in {folder}/config.json; is that this model's config?"
            )));
        }
        Ok(Self { checkpoint, spec })
    }

    /// Whether a config names a family of models that can be run.
    pub fn knows_family(config: &serde_json::Map<String, serde_json::Value>) -> bool {
        config.get("model_type").is_some_and(|family| family == config::FAMILY)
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
