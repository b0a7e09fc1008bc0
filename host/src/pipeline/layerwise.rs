//! Calibration and the layer solvers, a block at a time. Only the residual stream carries forward.

use tb_kernels::ops::Convert;

use super::{Bench, Span, Windows};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::model::{Activations, Angles, Block, Embedder, Model, Pass, Site, Transfer};
use crate::solvers::{ChannelSorter, LayerSolver, Retry, add_to_gram};
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Progress, Result};

/// The plan of a calibrated pruning.
pub struct Layerwise<'a> {
    model: &'a Model<'a>,
    method: Method,
    coring: CoringSettings,
    transfer: Transfer,
    angles: Angles,
    residual: Matrix,
    block: Block,
    grams: [Matrix; 4],
    embedder: Embedder,
    activations: Activations,
    /// A batch of the residual stream, for a pass that must leave the stream as it is.
    trial: Matrix,
    /// For the sites whose width the pattern divides.
    solvers: [Option<LayerSolver>; 4],
    /// With the place for its order of the MLP's inner channels.
    sorter: Option<(ChannelSorter, Matrix)>,
}

/// Whether each layer sees the layers before it in its own block already pruned. SparseGPT and Wanda were published
/// with all of a block's statistics from one pass.
fn goes_site_by_site(method: Method) -> bool {
    method == Method::Admm
}

impl<'a> Layerwise<'a> {
    pub fn new(
        arena: &mut Arena,
        device: &DeviceInfo,
        model: &'a Model,
        span: Span,
        (method, coring, reorders): (Method, CoringSettings, bool),
        pattern: Pattern,
    ) -> Self {
        let (spec, batch) = (&model.spec, span.batch(device));
        let (transfer, angles) = (Transfer::new(arena), Angles::new(arena, spec, span.window));
        let residual = arena.matrix(DType::F32, span.tokens, spec.width);
        let embedder = arena.phase(|arena| Embedder::new(arena, spec, span.tokens));
        let block = Block::new(arena, spec);
        let widths = Site::ALL.map(|site| spec.shape(site).1);
        let grams = if goes_site_by_site(method) {
            let widest = widths.into_iter().fold(0, u64::max);
            let shared = arena.matrix(DType::F32, widest, widest);
            widths.map(|width| shared.reused(DType::F32, width, width))
        } else {
            widths.map(|width| arena.matrix(DType::F32, width, width))
        };
        let order = arena.matrix(DType::U32, 1, spec.mlp_width);
        let (activations, trial, sorter) = arena.phase(|arena| {
            let sorter = reorders.then(|| (ChannelSorter::new(arena, pattern, spec.shape(Site::MlpOut), batch), order));
            (Activations::new(arena, spec, batch), arena.matrix(DType::F32, batch, spec.width), sorter)
        });
        let solvers = Site::ALL.map(|site| spec.shape(site)).map(|(rows, width)| {
            pattern.divides(width).then(|| arena.phase(|arena| LayerSolver::new(arena, pattern, rows, width)))
        });
        Self {
            model,
            method,
            coring,
            transfer,
            angles,
            residual,
            block,
            grams,
            embedder,
            activations,
            trial,
            solvers,
            sorter,
        }
    }

    pub fn run(&self, bench: &mut Bench, windows: &Windows) -> Result<()> {
        let (engine, selection, spec) = (bench.engine, bench.selection, &self.model.spec);
        let mut progress = Progress::start(bench.journal.observer, "pruning", spec.blocks * Site::ALL.len() as u64);
        let pass = Pass::new(engine, spec, self.angles, self.activations)?;
        let batches = || self.activations.batches(self.residual);

        self.embedder.load(engine, self.transfer, self.model)?;
        self.embedder.embed(engine, &windows.tokens, self.residual)?;
        for index in 0..spec.blocks {
            self.block.load(engine, self.transfer, self.model, index)?;
            bench.journal.lap("load");
            if !goes_site_by_site(self.method) {
                self.gather_whole_block(engine, &pass)?;
            }
            // The MLP's output is the same in any order of its inner channels, but all its layers must then be written.
            let mut mlp = [Site::MlpIn, Site::MlpOut].into_iter().flat_map(|site| spec.layers(index, site));
            let sorter = self.sorter.filter(|_| mlp.all(|layer| selection.contains(&layer.name)));
            for site in Site::ALL {
                if let Some((sorter, order)) = sorter.filter(|_| site == Site::MlpIn) {
                    let inputs = pass.input_of(&self.block, Site::MlpOut, self.residual.top(self.trial.rows))?;
                    engine.upload(order, &sorter.sort(engine, self.block.weights[Site::MlpOut as usize], inputs)?)?;
                    bench.journal.lap("reorder");
                }
                let is_wanted = spec.layers(index, site).iter().any(|layer| selection.contains(&layer.name));
                if let Some(solver) = self.solvers[site as usize].filter(|_| is_wanted) {
                    if goes_site_by_site(self.method) {
                        for (number, batch) in batches().enumerate() {
                            add_to_gram(
                                engine,
                                self.grams[site as usize],
                                pass.input_of(&self.block, site, batch)?,
                                number == 0,
                            )?;
                        }
                    }
                    engine.synchronize()?;
                    bench.journal.lap("calibrate");
                    self.load_site(engine, &solver, index, site)?;
                    match (site, sorter) {
                        (Site::MlpIn, Some((_, order))) => solver.reorder_rows(engine, order)?,
                        (Site::MlpOut, Some((_, order))) => solver.reorder_columns(engine, order)?,
                        _ => {}
                    }
                    self.solve(bench, &solver, index, site)?;
                }
                let feeds_more = site != Site::MlpOut || index + 1 < spec.blocks;
                if site.closes_half() && feeds_more {
                    batches().try_for_each(|batch| pass.close_half(&self.block, site, batch))?;
                    engine.synchronize()?;
                    bench.journal.lap("calibrate");
                }
                progress.advance(1)?;
            }
        }
        Ok(())
    }

    fn gather_whole_block(&self, engine: &Engine, pass: &Pass) -> Result<()> {
        for (number, source) in self.activations.batches(self.residual).enumerate() {
            let trial = self.trial.top(source.rows);
            engine.run(Convert { source, out: trial, reverse: false })?;
            pass.close_half(&self.block, Site::AttentionOut, trial)?;
            pass.input_of(&self.block, Site::MlpOut, trial)?;
            for (&gram, inputs) in self.grams.iter().zip(self.activations.inputs) {
                add_to_gram(engine, gram, inputs.top(source.rows), number == 0)?;
            }
        }
        Ok(())
    }

    /// Gives the solver a site's weights with all the digits that the checkpoint has.
    fn load_site(&self, engine: &Engine, solver: &LayerSolver, index: u64, site: Site) -> Result<()> {
        let checkpoint = self.model.checkpoint;
        self.model.spec.layers(index, site).into_iter().try_for_each(|layer| {
            let [source, out] =
                [self.block.weights[site as usize], solver.dense].map(|all| all.rows_in(layer.rows.clone()));
            match checkpoint.require(&layer.name)?.dtype() == Some(source.dtype) {
                true => engine.run(Convert { source, out, reverse: false }),
                false => self.transfer.load(engine, checkpoint, &layer.name, out),
            }
        })
    }

    /// Solves a site's layers together, and puts the chosen ones into the block and the output.
    fn solve(&self, bench: &mut Bench, solver: &LayerSolver, index: u64, site: Site) -> Result<()> {
        let Bench { engine, selection, writer, journal } = bench;
        let (checkpoint, layers) = (self.model.checkpoint, self.model.spec.layers(index, site));
        let solution =
            solver.solve(engine, self.method, &self.coring, self.grams[site as usize]).map_err(
                |error| match error {
                    Error::Numerical(why) => Error::Numerical(format!("{}: {why}", layers[0].name)),
                    other => other,
                },
            )?;
        journal.lap("solve");
        for layer in layers.into_iter().filter(|layer| selection.contains(&layer.name)) {
            let (tensor, source) = (checkpoint.require(&layer.name)?, solution.weights.rows_in(layer.rows.clone()));
            let out = self.block.weights[site as usize].rows_in(layer.rows.clone());
            engine.run(Convert { source, out, reverse: false })?;
            let source = if tensor.dtype() == Some(out.dtype) { out } else { source };
            writer.write(tensor, |bytes| self.transfer.download(engine, source, tensor, bytes))?;
            if let Some(Retry { column, damping }) = solution.retry {
                journal.fall_back(
                    &layer.name,
                    format!("its Hessian would not factor at column {column}; damping was raised to {damping}"),
                );
            }
            let sum = |rows: &[f32]| layer.rows.clone().map(|row| f64::from(rows[row as usize])).sum::<f64>();
            let error = sum(&solution.errors) / sum(&solution.outputs);
            journal.pruned(tensor, self.method, error.is_finite().then_some(error.max(0.0)));
        }
        journal.lap("write");
        Ok(())
    }
}
