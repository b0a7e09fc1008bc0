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
    /// Whether any of the chosen tensors is N:M before the job.
    pub has_pruned_input: bool,
    checkpoint: &'a Checkpoint,
    names: HashSet<&'a str>,
    /// The tensors to quantize, which may include the embeddings.
    grids: HashMap<&'a str, Grid>,
    /// In a job that prunes nothing, the tensors that are N:M already.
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
            let remedy =
                "give its 16-bit original; `tb-prune recover` trains it on, and `tb-prune convert` stores it anew";
            return Err(Error::Model(format!("the model is quantized already, and would be rounded twice; {remedy}")));
        }
        let (include, exclude) =
            (Globs::new("--include", include, checkpoint)?, Globs::new("--exclude", exclude, checkpoint)?);
        let mut selection = Self::empty(checkpoint, sparsity);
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
                tensor.is_block_linear() && !checkpoint.is_unused(tensor)
            } else {
                matches(&include)
            } && !matches(&exclude);
            if wanted && sparsity.fits(tensor.width()) {
                selection.choose(tensor);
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
        let count = selection.chosen.iter().filter(is_done).count();
        selection.has_pruned_input = count > 0 || !selection.found_patterns.is_empty();
        if count > 0 {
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

    /// Takes the blocks' linear layers that are pruned or quantized already, with the pattern and the grids that they have.
    pub fn of_compressed(checkpoint: &'a Checkpoint) -> Result<Self> {
        let matrices = || checkpoint.tensors().iter().filter(|tensor| tensor.is_weight_matrix());
        let layers = || matrices().filter(|tensor| tensor.is_block_linear() && !checkpoint.is_unused(tensor));
        let found =
            |tensor: &'a Tensor| Some((&tensor.name[..], tensor.pattern.or_else(|| pattern_in(checkpoint, tensor))?));
        let found_patterns: HashMap<_, _> = matrices().filter_map(found).collect();
        // One optimizer has one pattern. Rounding adds zeros, which can hide that pattern in some layers that have it.
        let is_shared =
            |&pattern: &Pattern| layers().all(|own| own.grid().is_none() || checkpoint.has_pattern(own, pattern));
        let pattern = layers().find_map(|tensor| found_patterns.get(&tensor.name[..]).copied()).filter(is_shared);
        let sparsity = pattern.map_or(Sparsity::Dense, Sparsity::Structured);
        let mut selection =
            Self { found_patterns, has_pruned_input: pattern.is_some(), ..Self::empty(checkpoint, sparsity) };
        selection.grids.extend(matrices().filter_map(|tensor| Some((&tensor.name[..], tensor.grid()?))));
        for tensor in layers() {
            if pattern.map_or(tensor.grid().is_some(), |pattern| checkpoint.has_pattern(tensor, pattern)) {
                selection.choose(tensor);
            } else {
                selection.left_dense.push(tensor.name.clone());
            }
        }
        if selection.chosen.is_empty() {
            return Err(Error::Model(
                "no layer of the model is N:M or quantized; --model is the compressed one, and --teacher the dense one"
                    .into(),
            ));
        }
        Ok(selection)
    }

    fn empty(checkpoint: &'a Checkpoint, sparsity: Sparsity) -> Self {
        let (chosen, left_dense, names, grids, found_patterns) = Default::default();
        Self { sparsity, chosen, left_dense, has_pruned_input: false, checkpoint, names, grids, found_patterns }
    }

    fn choose(&mut self, tensor: &'a Tensor) {
        self.chosen.push(tensor);
        self.names.insert(&tensor.name);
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
