//! Calibration and the layer solvers, a block at a time. Only the residual stream carries forward.

use std::sync::mpsc::Receiver;

use tb_kernels::ops::Convert;

use super::site::SiteWork;
use super::stream::Stream;
use super::{Bench, Span, Windows};
use crate::device::{Arena, Engine, View};
use crate::model::{Activations, Angles, Block, Embedder, Inputs, Model, Pass, Site, Transfer};
use crate::solvers::{ChannelSorter, LayerSolver, add_to_gram};
use crate::types::{CoringSettings, DType, Error, Matrix, Method, Pattern, Progress, Result};

/// The most memory to spend on saving a pass.
const KEPT_BYTES: u64 = 1 << 30;

/// The plan of a calibrated pruning.
pub struct Layerwise<'a> {
    model: &'a Model<'a>,
    method: Method,
    coring: CoringSettings,
    pattern: Pattern,
    transfer: Transfer,
    angles: Angles,
    residual: Stream,
    block: Block,
    /// For each site, those of its experts one below another.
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
            let block = Block::new(arena, spec);
            let block = if pattern == Pattern::TWO_OF_FOUR {
                block.packing_if_it_pays(arena, spec, engine.info())
            } else {
                block
            };
            let order = arena.matrix(DType::U32, 1, spec.mlp_width);
            let shapes = Site::ALL.map(|site| (spec.experts_in(site) * spec.shape(site).1, spec.shape(site).1));
            let widest = shapes.iter().fold(0, |widest, shape| shape.1.max(widest));
            let is_simple = goes_site_by_site(method) && !spec.is_parallel && !spec.is_mixture();
            let keeps = is_simple && !is_on_host && span.tokens.saturating_mul(2 * widest) <= KEPT_BYTES;
            let kept = arena.optional(keeps, DType::Bf16, span.tokens, widest);
            let grams = if goes_site_by_site(method) {
                let shared =
                    arena.matrix(DType::F32, 1, shapes.iter().fold(0, |most, (rows, cols)| most.max(rows * cols)));
                shapes.map(|(rows, cols)| shared.reused(DType::F32, rows, cols))
            } else {
                shapes.map(|(rows, cols)| arena.matrix(DType::F32, rows, cols))
            };
            let (activations, trial, sorter) = arena.phase(|arena| {
                let sorter = reorders.then(|| ChannelSorter::new(arena, pattern, spec.shape(Site::MlpOut), batch));
                (Activations::new(arena, spec, batch), arena.matrix(DType::F32, batch, spec.width), sorter)
            });
            let solvers = Site::ALL.map(|site| spec.expert_shape(site)).map(|shape| {
                pattern
                    .divides(shape.1)
                    .then(|| arena.phase(|arena| LayerSolver::new(arena, engine.info(), pattern, shape)))
            });
            Self {
                model,
                method,
                coring,
                pattern,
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
        let pass = Pass::new(engine, spec, self.angles, self.activations)?.rough();
        self.embedder.load(engine, self.transfer, self.model)?;
        self.residual.embed(engine, &self.embedder, &windows.tokens, windows.length)?;
        let mut is_half_loaded = false;
        for index in 0..spec.blocks {
            if bench.recall(self.transfer, &self.block, self.model, index)? {
                self.residual.update(engine, |batch| pass.forward(&self.block, batch))?;
                progress.advance(Site::ALL.len() as u64)?;
                continue;
            }
            if !std::mem::replace(&mut is_half_loaded, self.loads_early()) {
                self.block.load(engine, self.transfer, self.model, index)?;
                bench.journal.lap("load");
            }
            self.prune_block(bench, &pass, index, &mut progress)?;
        }
        self.residual.close();
        Ok(())
    }

    /// Whether each half's weights arrive while the other half works.
    fn loads_early(&self) -> bool {
        goes_site_by_site(self.method) && !self.model.spec.is_parallel
    }

    fn prune_block(&self, bench: &mut Bench, pass: &Pass, index: u64, progress: &mut Progress) -> Result<()> {
        let (engine, spec) = (bench.engine, &self.model.spec);
        let mut counts = Site::ALL.map(|site| vec![0; spec.experts_in(site) as usize]);
        if !goes_site_by_site(self.method) {
            self.gather_whole_block(engine, pass, &mut counts)?;
        }
        let works = Site::ALL
            .map(|site| SiteWork::new(bench, self.model, (&self.block, self.transfer), (index, site), self.pattern));
        // The MLP's output is the same in any order of its inner channels, but all its layers must then be written.
        let sorter = self.sorter.filter(|_| works[2..].iter().all(SiteWork::changes_all));
        for ((site, work), counts) in Site::ALL.into_iter().zip(&works).zip(&mut counts) {
            let solver = self.solvers[site as usize].filter(|_| work.changes_any());
            if let Some(solver) = solver {
                let search = sorter.filter(|_| site == Site::MlpIn).map(|sorter| {
                    let inputs =
                        pass.input_of(&self.block, Site::MlpOut, self.residual.bring(engine, 0..self.trial.rows)?)?;
                    sorter.sort(engine, self.block.weights[Site::MlpOut as usize], inputs.all)
                });
                let search = search.transpose()?;
                if goes_site_by_site(self.method) {
                    self.gather_site(engine, pass, site, counts)?;
                }
                engine.synchronize()?;
                bench.journal.lap("calibrate");
                self.solve(bench, &solver, (work, site), counts, sorter.is_some(), search)?;
            }
            if site == Site::MlpOut {
                bench.finish_block(&self.block, self.model, index)?;
            }
            let next = index + site.half() as u64;
            if site.closes_half() && next < spec.blocks {
                engine.synchronize()?;
                let mut kept = self.kept_batches(site).filter(|_| solver.is_some());
                self.residual.update(engine, |batch| match kept.next() {
                    Some(inputs) => pass.add_output(&self.block, site, &inputs.into(), batch),
                    None => pass.close_half(&self.block, site, batch),
                })?;
                // The other half's weights are idle meanwhile, so those that are needed next take their place.
                if self.loads_early() {
                    self.block.load_half(engine, self.transfer, self.model, (next, 1 - site.half()), true)?;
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

    fn gram(&self, site: Site, expert: u64) -> Matrix {
        let all = self.grams[site as usize];
        all.rows_in(expert * all.cols..(expert + 1) * all.cols)
    }

    /// Adds a batch to the statistics of a site's experts, and counts their tokens.
    fn absorb(&self, engine: &Engine, site: Site, inputs: &Inputs, counts: &mut [u64]) -> Result<()> {
        for (expert, (share, count)) in
            (0..).zip(inputs.shares().zip(counts)).filter(|(_, (share, _))| !share.is_empty())
        {
            add_to_gram(engine, self.gram(site, expert), inputs.all.rows_in(share.clone()), *count == 0)?;
            *count += share.end - share.start;
        }
        Ok(())
    }

    fn gather_site(&self, engine: &Engine, pass: &Pass, site: Site, counts: &mut [u64]) -> Result<()> {
        let mut kept = self.kept_batches(site);
        self.residual.read(engine, |batch| {
            let inputs = pass.input_of(&self.block, site, batch)?;
            self.absorb(engine, site, &inputs, counts)?;
            kept.next().map_or(Ok(()), |out| engine.run(Convert { source: inputs.all, out, reverse: false }))
        })
    }

    fn gather_whole_block(&self, engine: &Engine, pass: &Pass, counts: &mut [Vec<u64>; 4]) -> Result<()> {
        self.residual.read(engine, |source| {
            let trial = self.trial.top(source.rows);
            engine.run(Convert { source, out: trial, reverse: false })?;
            let mut sites = Site::ALL.into_iter().zip(pass.all_inputs(&self.block, trial)?).zip(&mut *counts);
            sites.try_for_each(|((site, inputs), counts)| self.absorb(engine, site, &inputs, counts))
        })
    }

    /// Solves each expert of a site. If the MLP `is_reordered`, its first site gets the order that a search has found
    /// meanwhile.
    fn solve(
        &self,
        bench: &mut Bench,
        solver: &LayerSolver,
        (work, site): (&SiteWork, Site),
        counts: &[u64],
        is_reordered: bool,
        mut search: Option<Receiver<Vec<u32>>>,
    ) -> Result<()> {
        let (engine, mut sums) = (bench.engine, [0.0; 2]);
        for (expert, &count) in (0..).zip(counts) {
            work.load(engine, expert, solver.dense)?;
            if site == Site::MlpOut && is_reordered {
                solver.reorder_columns(engine, self.order)?;
            }
            let mut solution = solver.solve(engine, self.method, &self.coring, (self.gram(site, expert), count))?;
            if let Some(search) = search.take() {
                engine.upload(self.order, &search.recv().map_err(|error| Error::Internal(error.to_string()))?)?;
                work.reorder_biases(bench, self.order, solver.dense)?;
                solution.weights = solver.reordered_solution(engine, self.order)?;
            }
            bench.journal.lap("solve");
            work.store(bench, expert, &solution, &mut sums)?;
            bench.journal.lap("write");
        }
        self.block.set_sparse(engine, site, self.pattern == Pattern::TWO_OF_FOUR && work.ends_sparse())
    }
}
