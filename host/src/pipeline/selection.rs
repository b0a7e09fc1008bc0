//! Which tensors are pruned.

use globset::{Glob, GlobMatcher};

use super::Journal;
use crate::formats::{Checkpoint, Tensor};
use crate::types::{Error, Result, Sparsity};

fn is_weight_matrix(tensor: &Tensor) -> bool {
    tensor.shape.len() == 2 && tensor.count() > 0 && tensor.precision().is_some()
}

/// Whether a tensor is the weight of a linear layer, other than a router, in a numbered block.
pub fn is_block_linear(tensor: &Tensor) -> bool {
    let words: Vec<&str> = tensor.name.split('.').collect();
    let in_block =
        words.windows(2).any(|pair| ["layers", "h", "blocks"].contains(&pair[0]) && pair[1].parse::<u32>().is_ok());
    let is_linear =
        matches!(words[..], [.., layer, "weight"] if !["gate", "router"].contains(&layer) && !layer.contains("norm"));
    is_weight_matrix(tensor) && in_block && is_linear
}

/// The tensors to prune, and the blocks' linear layers that stay dense.
pub struct Selection<'a> {
    pub chosen: Vec<&'a Tensor>,
    pub left_dense: Vec<String>,
}

impl<'a> Selection<'a> {
    /// Takes the matrices that `include` matches, or without it the blocks' linear layers, less what `exclude` matches.
    pub fn new(
        checkpoint: &'a Checkpoint,
        sparsity: Sparsity,
        [include, exclude]: [&[String]; 2],
        journal: &mut Journal,
    ) -> Result<Self> {
        let (include, exclude) =
            (Globs::new("--include", include, checkpoint)?, Globs::new("--exclude", exclude, checkpoint)?);
        let mut selection = Self { chosen: Vec::new(), left_dense: Vec::new() };
        for tensor in checkpoint.tensors().iter().filter(|tensor| is_weight_matrix(tensor)) {
            let included = if include.0.is_empty() { is_block_linear(tensor) } else { include.matches(tensor) };
            let wanted = included && !exclude.matches(tensor);
            if wanted && sparsity.fits(tensor.width()) {
                selection.chosen.push(tensor);
                continue;
            }
            if wanted {
                journal.fall_back(
                    &tensor.name,
                    format!("stays dense: its width, {}, is not whole groups of {sparsity}", tensor.width()),
                );
            }
            selection.left_dense.extend(is_block_linear(tensor).then(|| tensor.name.clone()));
        }
        if selection.chosen.is_empty() {
            return Err(Error::Model(format!(
                "no layer can be pruned to {sparsity}; check --sparsity, --include and --exclude"
            )));
        }
        Ok(selection)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.chosen.iter().any(|tensor| tensor.name == name)
    }
}

struct Globs(Vec<GlobMatcher>);

impl Globs {
    /// A glob that matches nothing is a typing mistake, and would quietly prune the wrong layers.
    fn new(flag: &str, texts: &[String], checkpoint: &Checkpoint) -> Result<Self> {
        let compile = |text: &String| {
            let glob = Glob::new(text).map_err(|error| Error::Usage(format!("{flag}: {error}")))?.compile_matcher();
            if checkpoint.tensors().iter().any(|tensor| is_weight_matrix(tensor) && names(&glob, tensor)) {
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
