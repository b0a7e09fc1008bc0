//! Calibration and the layer solvers, a block at a time. Only the residual stream carries forward.

use std::sync::mpsc::Receiver;

use tb_kernels::ops::Convert;

use super::stream::Stream;
use super::{Bench, Span, Windows};
use crate::device::{Arena, Engine, View};
use crate::model::{Activations, Angles, Block, Embedder, Model, Pass, Site, Transfer};
use crate::solvers::{ChannelSorter, LayerSolver, Retry, add_to_gram};
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Progress, Result};

/// The most memory to spend on saving a pass.
const KEPT_BYTES: u64 = 1 << 30;

/// The plan of a calibrated pruning.
pub struct Layerwise<'a> {
    model: &'a Model<'a>,
    method: Method,
    coring: CoringSettings,
    transfer: Transfer,
    angles: Angles,
    residual: Stream,
    block: Block,
    grams: [Matrix; 4],
    embedder: Embedder,
    activations: Activations,
    /// A batch of the residual stream, for a pass that must leave the stream as it is.
    trial: Matrix,
    /// Optional: the inputs of the site that closes a half, for all tokens, which spares computing them twice.
    kept: Matrix,
    /// For the sites whose width the pattern divides.
    solvers: [Option<LayerSolver>; 4],
    sorter: Option<ChannelSorter>,
    /// Of the MLP's inner channels.
    order: Matrix,
}

/// Whether each layer sees the layers before it in its own block already pruned. SparseGPT and Wanda were published
/// with all of a block's statistics from one pass.
fn goes_site_by_site(method: Method) -> bool {
    method == Method::Admm
}

impl<'a> Layerwise<'a> {
    pub fn new(
        arena: &mut Arena,
        engine: &Engine,
        model: &'a Model,
        span: Span,
        (method, coring, reorders): (Method, CoringSettings, bool),
        pattern: Pattern,
    ) -> Self {
        let (spec, batch) = (&model.spec, span.batch(engine.info()));
        arena.first_fit(engine.room(), [false, true], |arena, is_on_host| {
            let (transfer, angles) = (Transfer::new(arena), Angles::new(arena, spec, span.window));
            let residual = Stream::new(arena, [span.tokens, batch, spec.width], is_on_host);
            let embedder = arena.phase(|arena| Embedder::new(arena, spec, batch));
            let (block, order) = (Block::new(arena, spec), arena.matrix(DType::U32, 1, spec.mlp_width));
            let widths = Site::ALL.map(|site| spec.shape(site).1);
            let widest = widths.into_iter().fold(0, u64::max);
            let keeps =
                goes_site_by_site(method) && !is_on_host && span.tokens.saturating_mul(2 * widest) <= KEPT_BYTES;
            let kept = arena.optional(keeps, DType::Bf16, span.tokens, widest);
            let grams = if goes_site_by_site(method) {
                let shared = arena.matrix(DType::F32, widest, widest);
                widths.map(|width| shared.reused(DType::F32, width, width))
            } else {
                widths.map(|width| arena.matrix(DType::F32, width, width))
            };
            let (activations, trial, sorter) = arena.phase(|arena| {
                let sorter = reorders.then(|| ChannelSorter::new(arena, pattern, spec.shape(Site::MlpOut), batch));
                (Activations::new(arena, spec, batch), arena.matrix(DType::F32, batch, spec.width), sorter)
            });
            let solvers = Site::ALL.map(|site| spec.shape(site)).map(|shape| {
                pattern
                    .divides(shape.1)
                    .then(|| arena.phase(|arena| LayerSolver::new(arena, engine.info(), pattern, shape)))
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
                kept,
                solvers,
                sorter,
                order,
            }
        })
    }

    pub fn run(&self, bench: &mut Bench, windows: &Windows) -> Result<()> {
        let (engine, spec) = (bench.engine, &self.model.spec);
        let mut progress = Progress::start(bench.journal.observer, "pruning", spec.blocks * Site::ALL.len() as u64);
        let pass = Pass::new(engine, spec, self.angles, self.activations)?;
        self.embedder.load(engine, self.transfer, self.model)?;
        self.residual.embed(engine, &self.embedder, &windows.tokens)?;
        let mut is_half_loaded = false;
        for index in 0..spec.blocks {
            if bench.recall(self.transfer, &self.block, self.model, index)? {
                self.residual.update(engine, |batch| pass.forward(&self.block, batch))?;
                progress.advance(Site::ALL.len() as u64)?;
                continue;
            }
            if !std::mem::replace(&mut is_half_loaded, goes_site_by_site(self.method)) {
                self.block.load(engine, self.transfer, self.model, index)?;
                bench.journal.lap("load");
            }
            self.prune_block(bench, &pass, index, &mut progress)?;
        }
        self.residual.close();
        Ok(())
    }

    fn prune_block(&self, bench: &mut Bench, pass: &Pass, index: u64, progress: &mut Progress) -> Result<()> {
        let (engine, selection, spec) = (bench.engine, bench.selection, &self.model.spec);
        if !goes_site_by_site(self.method) {
            self.gather_whole_block(engine, pass)?;
        }
        // The MLP's output is the same in any order of its inner channels, but all its layers must then be written.
        let mut mlp = [Site::MlpIn, Site::MlpOut].into_iter().flat_map(|site| spec.layers(index, site));
        let sorter = self.sorter.filter(|_| mlp.all(|layer| selection.contains(&layer.name)));
        for site in Site::ALL {
            let is_wanted = spec.layers(index, site).iter().any(|layer| selection.contains(&layer.name));
            if let Some(solver) = self.solvers[site as usize].filter(|_| is_wanted) {
                let search = sorter.filter(|_| site == Site::MlpIn).map(|sorter| {
                    let inputs =
                        pass.input_of(&self.block, Site::MlpOut, self.residual.bring(engine, 0..self.trial.rows)?)?;
                    sorter.sort(engine, self.block.weights[Site::MlpOut as usize], inputs)
                });
                let search = search.transpose()?;
                if goes_site_by_site(self.method) {
                    self.gather_site(engine, pass, site)?;
                }
                engine.synchronize()?;
                bench.journal.lap("calibrate");
                self.load_site(engine, &solver, index, site)?;
                if site == Site::MlpOut && sorter.is_some() {
                    solver.reorder_columns(engine, self.order)?;
                }
                self.solve(bench, &solver, index, site, search)?;
            }
            if site == Site::MlpOut {
                bench.finish_block(&self.block, self.model, index)?;
            }
            let next = index + site.half() as u64;
            if site.closes_half() && next < spec.blocks {
                engine.synchronize()?;
                let mut kept = self.kept_batches(site).filter(|_| is_wanted);
                self.residual.update(engine, |batch| match kept.next() {
                    Some(inputs) => pass.add_output(&self.block, site, inputs, batch),
                    None => pass.close_half(&self.block, site, batch),
                })?;
                // The other half's weights are idle meanwhile, so those that are needed next take their place.
                if goes_site_by_site(self.method) {
                    self.block.load_half_early(engine, self.transfer, self.model, next, 1 - site.half())?;
                }
                engine.synchronize()?;
                bench.journal.lap("calibrate");
            }
            progress.advance(1)?;
        }
        Ok(())
    }

    /// None if the site's inputs are not kept.
    fn kept_batches(&self, site: Site) -> impl Iterator<Item = Matrix> {
        let kept =
            (self.kept.is_present() && site.closes_half()).then(|| self.kept.cols_in(0..self.model.spec.shape(site).1));
        kept.into_iter().flat_map(|kept| self.activations.batches(kept))
    }

    fn gather_site(&self, engine: &Engine, pass: &Pass, site: Site) -> Result<()> {
        let mut kept = self.kept_batches(site);
        self.residual.read(engine, |batch, is_first| {
            let source = pass.input_of(&self.block, site, batch)?;
            add_to_gram(engine, self.grams[site as usize], source, is_first)?;
            kept.next().map_or(Ok(()), |out| engine.run(Convert { source, out, reverse: false }))
        })
    }

    fn gather_whole_block(&self, engine: &Engine, pass: &Pass) -> Result<()> {
        self.residual.read(engine, |source, is_first| {
            let trial = self.trial.top(source.rows);
            engine.run(Convert { source, out: trial, reverse: false })?;
            pass.close_half(&self.block, Site::AttentionOut, trial)?;
            pass.input_of(&self.block, Site::MlpOut, trial)?;
            let mut sites = self.grams.iter().zip(self.activations.inputs);
            sites.try_for_each(|(&gram, inputs)| add_to_gram(engine, gram, inputs.top(source.rows), is_first))
        })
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

    /// Solves a site's layers together, and puts the chosen ones into the block and the output, with their rows in the
    /// order that a search has found meanwhile.
    fn solve(
        &self,
        bench: &mut Bench,
        solver: &LayerSolver,
        index: u64,
        site: Site,
        search: Option<Receiver<Vec<u32>>>,
    ) -> Result<()> {
        let (engine, selection, layers) = (bench.engine, bench.selection, self.model.spec.layers(index, site));
        let mut solution = solver.solve(engine, self.method, &self.coring, self.grams[site as usize]).map_err(
            |error| match error {
                Error::Numerical(why) => Error::Numerical(format!("{}: {why}", layers[0].name)),
                other => other,
            },
        )?;
        if let Some(search) = search {
            engine.upload(self.order, &search.recv().map_err(|error| Error::Internal(error.to_string()))?)?;
            solution.weights = solver.reordered_solution(engine, self.order)?;
        }
        bench.journal.lap("solve");
        for layer in layers.into_iter().filter(|layer| selection.contains(&layer.name)) {
            let tensor = self.model.checkpoint.require(&layer.name)?;
            let [source, place] =
                [solution.weights, self.block.weights[site as usize]].map(|all| all.rows_in(layer.rows.clone()));
            bench.store(self.transfer, tensor, source, place)?;
            if let Some(Retry { column, damping }) = solution.retry {
                let message =
                    format!("its Hessian would not factor at column {column}; damping was raised to {damping}");
                bench.journal.fall_back(&layer.name, message);
            }
            let sum = |rows: &[f32]| layer.rows.clone().map(|row| f64::from(rows[row as usize])).sum::<f64>();
            let error = sum(&solution.errors) / sum(&solution.outputs);
            bench.journal.pruned(tensor, self.method, error.is_finite().then_some(error.max(0.0)));
        }
        bench.journal.lap("write");
        Ok(())
    }
}
