//! Between a site's layers in the checkpoint and the rows that a solver takes, an expert at a time.

use std::ops::Range;

use tb_kernels::ops::{Convert, GatherColumns};

use super::Bench;
use crate::device::{Engine, View};
use crate::formats::Tensor;
use crate::model::{Block, Layer, Model, Site, Transfer};
use crate::solvers::Solution;
use crate::types::{DType, Matrix, Method, Pattern, Result};

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Pruned,
    /// It has the pattern, and a solver could only harm it.
    AlreadySparse,
    LeftDense,
}

/// One site of the block that is on the device.
pub struct SiteWork<'a> {
    model: &'a Model<'a>,
    block: &'a Block,
    transfer: Transfer,
    index: u64,
    site: Site,
    layers: Vec<(Layer, &'a Tensor, Fate)>,
}

impl<'a> SiteWork<'a> {
    /// Records the chosen layers that need nothing done.
    pub fn new(
        bench: &mut Bench,
        model: &'a Model,
        (block, transfer): (&'a Block, Transfer),
        (index, site): (u64, Site),
        pattern: Pattern,
    ) -> Self {
        let decide = |layer: Layer| {
            let tensor = model.checkpoint.get(&layer.name)?;
            let fate = match (model.checkpoint.has_pattern(tensor, pattern), bench.selection.contains(&layer.name)) {
                (true, is_chosen) => {
                    if is_chosen {
                        bench.journal.pruned(tensor, Method::Magnitude, Some(0.0));
                    }
                    Fate::AlreadySparse
                }
                (false, true) => Fate::Pruned,
                (false, false) => Fate::LeftDense,
            };
            Some((layer, tensor, fate))
        };
        Self {
            layers: model.spec.layers(index, site).into_iter().filter_map(decide).collect(),
            model,
            block,
            transfer,
            index,
            site,
        }
    }

    fn fates(&self) -> impl Iterator<Item = Fate> {
        self.layers.iter().map(|&(.., fate)| fate)
    }

    pub fn changes_all(&self) -> bool {
        self.fates().all(|fate| fate == Fate::Pruned)
    }

    pub fn changes_any(&self) -> bool {
        self.fates().any(|fate| fate == Fate::Pruned)
    }

    pub fn ends_sparse(&self) -> bool {
        self.fates().all(|fate| fate != Fate::LeftDense)
    }

    /// The layers that an expert has rows of, with those rows: in the site, and in the expert.
    fn parts(&self, expert: u64) -> impl Iterator<Item = (&(Layer, &'a Tensor, Fate), [Range<u64>; 2])> {
        let own = self.model.spec.expert_rows(self.site, expert);
        self.layers.iter().filter_map(move |entry| {
            let (start, end) = (entry.0.rows.start.max(own.start), entry.0.rows.end.min(own.end));
            (start < end).then(|| (entry, [start..end, start - own.start..end - own.start]))
        })
    }

    /// Gives an expert's weights with all the digits that the checkpoint has.
    pub fn load(&self, engine: &Engine, expert: u64, out: Matrix) -> Result<()> {
        self.parts(expert).try_for_each(|((layer, tensor, _), [in_site, in_expert])| {
            let first = in_site.start - layer.rows.start;
            let (source, out) = (self.block.weights[self.site as usize].rows_in(in_site), out.rows_in(in_expert));
            match tensor.dtype() == Some(source.dtype) {
                true => engine.run(Convert { source, out, reverse: false }),
                false => self.transfer.load_rows(engine, self.model.checkpoint, (tensor, first), out),
            }
        })
    }

    /// Puts an expert's pruned layers into the block and the output. `sums` carries the squared error and output of a
    /// layer that goes on in the next expert.
    pub fn store(&self, bench: &mut Bench, expert: u64, solution: &Solution, sums: &mut [f64; 2]) -> Result<()> {
        let mut remarks = &solution.remarks[..];
        for ((layer, tensor, _), [in_site, in_expert]) in
            self.parts(expert).filter(|((.., fate), _)| *fate == Fate::Pruned)
        {
            let place = self.block.weights[self.site as usize].rows_in(in_site.clone());
            bench.store(self.transfer, tensor, solution.weights.rows_in(in_expert.clone()), place)?;
            // Layers that share their inputs share these too, so the first stands for all.
            for remark in std::mem::take(&mut remarks) {
                let whose = if tensor.is_stack_of_experts() { format!(", expert {expert}") } else { String::new() };
                bench.journal.fall_back(&format!("{}{whose}", layer.name), remark);
            }
            for (sum, rows) in sums.iter_mut().zip([&solution.errors, &solution.outputs]) {
                *sum += in_expert
                    .clone()
                    .map(|row| f64::from(rows[row as usize]))
                    .filter(|value| !value.is_nan())
                    .sum::<f64>();
            }
            if in_site.end == layer.rows.end {
                let [error, output] = std::mem::take(sums);
                bench.journal.pruned(
                    tensor,
                    solution.method,
                    Some(error / output).filter(|share| share.is_finite()).map(|share| share.max(0.0)),
                );
            }
        }
        Ok(())
    }

    /// Puts each run of its biases that is as long as an order in it.
    pub fn reorder_biases(&self, bench: &mut Bench, order: Matrix, scratch: Matrix) -> Result<()> {
        for layer in self.model.spec.bias_layers(self.index, self.site) {
            let place = self.block.biases[self.site as usize].cols_in(layer.rows);
            let [source, out] = [place, scratch].map(|all| all.reused(DType::F32, place.cols / order.cols, order.cols));
            bench.engine.run(GatherColumns { source, order, out })?;
            bench.store(self.transfer, self.model.checkpoint.require(&layer.name)?, out.flat(), place)?;
        }
        Ok(())
    }
}
