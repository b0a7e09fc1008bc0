//! A model in llama.cpp's terms: the name and keys of its architecture, and the names of its tensors.
//!
//! llama.cpp fixes much in its code that a config may vary. A model that it would compute differently is refused.

mod architecture;
mod keys;
mod tensors;

use std::collections::HashSet;

use self::architecture::Architecture;
use super::checked::Model;
use crate::formats::gguf::{Description, Vocabulary};
use crate::types::{Error, Result};

impl Model<'_> {
    /// What its GGUF file holds, and a warning for each thing that the file cannot.
    pub(crate) fn describe_as_gguf(&self) -> Result<(Description, Vec<String>)> {
        let (spec, folder, mut warnings) = (&self.spec, &self.checkpoint.folder, Vec::new());
        let architecture = Architecture::of(spec).map_err(|why| {
            Error::Model(format!(
                "llama.cpp cannot run this {} model as GGUF: {why}; choose --format hf or packed",
                spec.family
            ))
        })?;
        let mut description = Description {
            metadata: keys::metadata(spec, &architecture),
            placements: tensors::placements(spec, &architecture),
            computed: keys::rope_factors(spec),
        };
        let vocabulary = Vocabulary::of(folder, spec.vocab_size, [spec.start_token, spec.end_token])?;
        description.metadata.extend(vocabulary.metadata);
        warnings.extend(vocabulary.differences.into_iter().map(String::from));
        if let Some(window) = architecture.ignored_window {
            warnings.push(format!(
                "llama.cpp has no sliding window for this family, so its context ends at {window} tokens"
            ));
        }
        let placed: HashSet<_> = description.placements.iter().map(|placement| &placement.name).collect();
        let is_copy_of_table =
            |own| self.checkpoint.get(&spec.embedding.name).is_some_and(|table| self.checkpoint.are_copies(table, own));
        let mut others =
            self.checkpoint.tensors().iter().filter(|own| !placed.contains(&own.name) && !is_copy_of_table(own));
        if let Some(first) = others.next() {
            let count = 1 + others.count();
            warnings.push(format!(
                "{count} tensors that the language model does not use are left out, such as {}",
                first.name
            ));
        }
        Ok((description, warnings))
    }
}
