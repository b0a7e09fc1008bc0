//! Which tensors are pruned.

use std::collections::HashSet;

use globset::{Glob, GlobMatcher};

use crate::formats::{Checkpoint, Tensor};
use crate::journal::Journal;
use crate::types::{Error, Result, Sparsity};

/// The tensors to prune, and the blocks' linear layers that stay dense.
pub struct Selection<'a> {
    /// What the chosen tensors are pruned to.
    pub sparsity: Sparsity,
    pub chosen: Vec<&'a Tensor>,
    pub left_dense: Vec<String>,
    names: HashSet<&'a str>,
}

impl<'a> Selection<'a> {
    /// Takes the matrices that `include` matches, or without it the blocks' linear layers, less what `exclude` matches.
    pub fn new(
        checkpoint: &'a Checkpoint,
        sparsity: Sparsity,
        include: &[String],
        exclude: &[String],
        journal: &mut Journal,
    ) -> Result<Self> {
        checkpoint.require_plain_weights()?;
        let (include, exclude) =
            (Globs::new("--include", include, checkpoint)?, Globs::new("--exclude", exclude, checkpoint)?);
        let mut selection = Self { sparsity, chosen: Vec::new(), left_dense: Vec::new(), names: HashSet::new() };
        for tensor in checkpoint.tensors().iter().filter(|tensor| tensor.is_weight_matrix()) {
            // A tied table that is stored twice must stay the same in both places.
            let is_table = |other: &&Tensor| !other.is_block_linear() && checkpoint.are_copies(other, tensor);
            let copies = || checkpoint.tensors().iter().filter(is_table).chain([tensor]);
            let matches = |globs: &Globs| {
                !globs.0.is_empty()
                    && if tensor.is_block_linear() {
                        globs.matches(tensor)
                    } else {
                        copies().any(|copy| globs.matches(copy))
                    }
            };
            let wanted = if include.0.is_empty() {
                tensor.is_block_linear() && !checkpoint.is_in_draft_block(tensor)
            } else {
                matches(&include)
            } && !matches(&exclude);
            if wanted && sparsity.fits(tensor.width()) {
                selection.chosen.push(tensor);
                selection.names.insert(&tensor.name);
                continue;
            }
            if wanted {
                journal.fall_back(
                    &tensor.name,
                    format!("stays dense: its width, {}, is not whole groups of {sparsity}", tensor.width()),
                );
            }
            selection.left_dense.extend(tensor.is_block_linear().then(|| tensor.name.clone()));
        }
        for tensor in checkpoint.tensors().iter().filter(|tensor| tensor.is_unknown_stack()) {
            journal.fall_back(&tensor.name, "stays dense: it is not known which axis of these experts is their inputs");
        }
        let is_done =
            |tensor: &&&Tensor| sparsity.pattern().is_some_and(|pattern| checkpoint.has_pattern(tensor, pattern));
        if let count @ 1.. = selection.chosen.iter().filter(is_done).count() {
            journal.fall_back(
                "model",
                format!("{count} of its layers are {sparsity} already, and the method leaves them as they are"),
            );
        }
        if selection.chosen.is_empty() {
            return Err(Error::Model(format!(
                "no layer can be pruned to {sparsity}; check --sparsity, --include and --exclude"
            )));
        }
        Ok(selection)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.contains(name)
    }
}

struct Globs(Vec<GlobMatcher>);

impl Globs {
    /// A glob that matches nothing is a typing mistake, and would quietly prune the wrong layers.
    fn new(flag: &str, texts: &[String], checkpoint: &Checkpoint) -> Result<Self> {
        let compile = |text: &String| {
            let glob = Glob::new(text).map_err(|error| Error::Usage(format!("{flag}: {error}")))?.compile_matcher();
            if checkpoint.tensors().iter().any(|tensor| tensor.is_weight_matrix() && names(&glob, tensor)) {
                return Ok(glob);
            }
            Err(Error::Usage(format!(
                "{flag} {text:?} matches no weight matrix; write it like '*.mlp.*', for a name that `tb-prune inspect` lists"
            )))
        };
        texts.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    fn matches(&self, tensor: &Tensor) -> bool {
        self.0.iter().any(|glob| names(glob, tensor))
    }
}

/// A layer goes by its own name as well as its weight's.
fn names(glob: &GlobMatcher, tensor: &Tensor) -> bool {
    glob.is_match(&tensor.name) || glob.is_match(tensor.name.trim_end_matches(".weight"))
}
