//! Which tensors are pruned or quantized.

use std::collections::{HashMap, HashSet};

use globset::{Glob, GlobMatcher};

use crate::evaluation::pattern_in;
use crate::formats::{Checkpoint, Tensor};
use crate::journal::Journal;
use crate::types::{Error, Grid, Pattern, Result, Sparsity};

/// The tensors to prune or quantize, and the blocks' linear layers that stay as they are.
pub struct Selection<'a> {
    /// What the chosen tensors are pruned to.
    pub sparsity: Sparsity,
    pub chosen: Vec<&'a Tensor>,
    pub left_dense: Vec<String>,
    checkpoint: &'a Checkpoint,
    names: HashSet<&'a str>,
    /// The tensors to quantize, which may include the embeddings.
    grids: HashMap<&'a str, Grid>,
    /// In a job that prunes nothing, the chosen tensors that are N:M already.
    found_patterns: HashMap<&'a str, Pattern>,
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
        if checkpoint.is_quantized() {
            let remedy = "give its 16-bit original, or store it in another format with `tb-prune convert`";
            return Err(Error::Model(format!("the model is quantized already, and would be rounded twice; {remedy}")));
        }
        let (include, exclude) =
            (Globs::new("--include", include, checkpoint)?, Globs::new("--exclude", exclude, checkpoint)?);
        let mut selection = Self {
            sparsity,
            chosen: Vec::new(),
            left_dense: Vec::new(),
            checkpoint,
            names: HashSet::new(),
            grids: HashMap::new(),
            found_patterns: HashMap::new(),
        };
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
                let may_be_sparse = sparsity == Sparsity::Dense && !checkpoint.is_outline;
                let pattern = may_be_sparse.then(|| pattern_in(checkpoint, tensor)).flatten();
                selection.found_patterns.extend(pattern.map(|pattern| (tensor.name.as_str(), pattern)));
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
        if selection.chosen.is_empty() && sparsity != Sparsity::Dense {
            return Err(Error::Model(format!(
                "no layer can be pruned to {sparsity}; check --sparsity, --include and --exclude"
            )));
        }
        Ok(selection)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// The pattern that a tensor has in the result, if that is known to have one.
    pub fn pattern_of(&self, name: &str) -> Option<Pattern> {
        self.sparsity.pattern().filter(|_| self.contains(name)).or(self.found_patterns.get(name).copied())
    }

    /// The grid of a tensor that is quantized.
    pub fn grid(&self, name: &str) -> Option<Grid> {
        self.grids.get(name).copied()
    }

    /// The tensors that are quantized, in the checkpoint's order.
    pub fn quantized(&self) -> impl Iterator<Item = (&'a Tensor, Grid)> {
        self.checkpoint.tensors().iter().filter_map(|tensor| Some((tensor, self.grid(&tensor.name)?)))
    }

    pub fn set_grid(&mut self, tensor: &'a Tensor, grid: Grid) {
        self.grids.insert(&tensor.name, grid);
    }

    /// Fails if no tensor has a grid. In a job that prunes nothing, a chosen tensor without one is then left as it is.
    pub fn require_quantized(&mut self) -> Result<()> {
        if self.grids.is_empty() {
            return Err(Error::Model("no layer can be quantized; check --group-size, --include and --exclude".into()));
        }
        let is_idle =
            |tensor: &mut &Tensor| self.sparsity == Sparsity::Dense && !self.grids.contains_key(tensor.name.as_str());
        for tensor in self.chosen.extract_if(.., is_idle) {
            self.names.remove(tensor.name.as_str());
            self.left_dense.extend(tensor.is_block_linear().then(|| tensor.name.clone()));
        }
        Ok(())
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
