//! The weights of one transformer block. Matrices are bf16, and vectors f32.

use std::cell::Cell;

use tb_kernels::ops::{Compress, Linear};

use super::{Model, NormWeights, Site, Spec, Transfer};
use crate::device::{Arena, DeviceInfo, Engine, View};
use crate::types::{DType, Matrix, Result};

/// A place on the device for a block's weights, which remembers what it was last given.
#[derive(Clone)]
pub struct Block {
    /// For each site.
    pub weights: [Matrix; 4],
    /// Optional: one row for each site.
    pub biases: [Matrix; 4],
    /// Before each half, after each half, and of the heads' queries and keys.
    pub(super) norms: [[NormWeights; 2]; 3],
    /// Optional: experts x width.
    pub(super) router: Matrix,
    /// For each site that has room for them: its kept weights and their indices.
    packed: [Option<[Matrix; 2]>; 4],
    /// Whether those sites are packed whatever they hold, because their dense weights do not stay.
    pub(super) always_packs: bool,
    is_packed: Cell<[bool; 4]>,
    number: Cell<u64>,
}

impl Block {
    /// Plans one.
    pub fn new(arena: &mut Arena, spec: &Spec) -> Self {
        Self::of_type(arena, spec, DType::Bf16)
    }

    /// Plans a value of another type for each weight.
    pub fn of_type(arena: &mut Arena, spec: &Spec, dtype: DType) -> Self {
        let weights = Site::ALL.map(|site| spec.shape(site)).map(|(rows, cols)| arena.matrix(dtype, rows, cols));
        Self::around(arena, spec, weights)
    }

    /// Plans all but the sites' weights.
    pub(super) fn around(arena: &mut Arena, spec: &Spec, weights: [Matrix; 4]) -> Self {
        let norms = [
            (true, spec.width),
            (spec.family.post_norms.is_some(), spec.width),
            (spec.family.head_norms.is_some(), spec.head_dim),
        ];
        Self {
            weights,
            biases: Site::ALL.map(|site| arena.optional(spec.biases[site as usize], DType::F32, 1, spec.shape(site).0)),
            norms: norms.map(|(is_there, width)| [(); 2].map(|()| NormWeights::new(arena, spec, is_there, width))),
            router: arena.optional(spec.is_mixture(), weights[0].dtype, spec.experts_in(Site::MlpIn), spec.width),
            packed: [None; 4],
            always_packs: false,
            is_packed: Cell::default(),
            number: Cell::default(),
        }
    }

    /// Whether the sparse products take a site's shape.
    pub fn can_pack(spec: &Spec, site: Site) -> bool {
        spec.shape(site).1.is_multiple_of(Linear::STEP)
    }

    /// Adds room to pack some sites. Whenever such a site is 2:4, forward passes then use the sparse products.
    pub fn packing(mut self, arena: &mut Arena, spec: &Spec, is_wanted: impl Fn(Site) -> bool) -> Self {
        self.packed = Site::ALL.map(|site| {
            let (rows, cols) = spec.shape(site);
            (is_wanted(site) && Self::can_pack(spec, site)).then(|| {
                let indices = arena.matrix(DType::U16, rows, (cols / 16).next_multiple_of(8)).cols_in(0..cols / 16);
                [arena.matrix(DType::Bf16, rows, cols / 2), indices]
            })
        });
        self
    }

    /// Each of its tensors, by the name that it has in the block with this number: the layers, then the norms, the
    /// biases and the router.
    pub fn tensors(&self, spec: &Spec, index: u64) -> Vec<(String, Matrix)> {
        let layers = Site::ALL.into_iter().flat_map(|site| {
            spec.layers(index, site)
                .into_iter()
                .map(move |layer| (layer.name, self.weights[site as usize].rows_in(layer.rows)))
        });
        layers.chain((0..2).flat_map(|half| self.small_tensors(spec, index, half))).collect()
    }

    fn small_tensors(&self, spec: &Spec, index: u64, half: usize) -> Vec<(String, Matrix)> {
        let (family, mut all) = (spec.family, Vec::new());
        let places = [(0, half), (1, half)].into_iter().chain([(2, 0), (2, 1)].into_iter().filter(|_| half == 0));
        for (kind, which) in places {
            if let Some(names) = [Some(family.norms), family.post_norms, family.head_norms][kind] {
                all.extend(self.norms[kind][which].tensors(spec.name_in(index, &format!("{}.weight", names[which]))));
            }
        }
        for &site in &Site::ALL[2 * half..][..2] {
            all.extend(
                spec.bias_layers(index, site)
                    .into_iter()
                    .map(|bias| (bias.name, self.biases[site as usize].cols_in(bias.rows))),
            );
        }
        let router = spec.experts.filter(|_| half == 1);
        all.extend(
            router.map(|experts| (spec.name_in(index, &format!("{}.gate.weight", experts.module)), self.router)),
        );
        all
    }

    /// Makes it the model's block with this number.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model, index: u64) -> Result<()> {
        (0..2).try_for_each(|half| self.load_half(engine, transfer, model, (index, half), false))
    }

    /// Likewise for one half. If it `is_early`, that goes on beside the work since the engine was last synchronized,
    /// which must not use that half.
    pub fn load_half(
        &self,
        engine: &Engine,
        transfer: Transfer,
        model: &Model,
        (index, half): (u64, usize),
        is_early: bool,
    ) -> Result<()> {
        for &site in &Site::ALL[2 * half..][..2] {
            for layer in model.spec.layers(index, site) {
                let (tensor, out) =
                    (model.checkpoint.require(&layer.name)?, self.weights[site as usize].rows_in(layer.rows));
                match is_early && tensor.dtype() == Some(out.dtype) {
                    true => engine.upload_early(out, &model.checkpoint.bytes(tensor))?,
                    false => transfer.load(engine, model.checkpoint, &layer.name, out)?,
                }
            }
            self.set_sparse(
                engine,
                site,
                self.packed[site as usize].is_some() && (self.always_packs || model.is_two_of_four(index, site)),
            )?;
        }
        // Only attention depends on it.
        if half == 0 {
            self.number.set(index);
        }
        transfer.load_all(engine, model.checkpoint, &self.small_tensors(&model.spec, index, half))
    }

    /// Must follow any change to a site's weights, and says whether they are now 2:4.
    pub fn set_sparse(&self, engine: &Engine, site: Site, is_two_of_four: bool) -> Result<()> {
        let (room, mut is_packed) = (self.packed[site as usize].filter(|_| is_two_of_four), self.is_packed.get());
        is_packed[site as usize] = room.is_some();
        self.is_packed.set(is_packed);
        room.map_or(Ok(()), |[values, indices]| {
            engine.run(Compress { dense: self.weights[site as usize], values, indices })
        })
    }

    /// Adds room to pack all sites, if that makes products of many tokens faster on a device.
    pub fn packing_if_it_pays(self, arena: &mut Arena, spec: &Spec, device: &DeviceInfo) -> Self {
        self.packing(arena, spec, |_| spec.width >= device.packs_from)
    }

    /// Like [`Self::set_sparse`], after a change to all sites that kept their patterns.
    pub fn repack(&self, engine: &Engine) -> Result<()> {
        Site::ALL.into_iter().try_for_each(|site| self.set_sparse(engine, site, self.is_packed.get()[site as usize]))
    }

    /// A site's weights for a forward pass, with their indices if they are packed.
    pub(super) fn operands(&self, site: Site) -> [Matrix; 2] {
        self.packed[site as usize]
            .filter(|_| self.is_packed.get()[site as usize])
            .unwrap_or([self.weights[site as usize], Matrix::ABSENT])
    }

    pub(super) fn number(&self) -> u64 {
        self.number.get()
    }
}
