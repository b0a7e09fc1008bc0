//! The small operations around a linear layer that its GEMV computes too, with the same bits as their own kernels.

use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::ops::{Activate, AddBias, KvCacheStore, Linear, Norm, Rope};

/// The features from one row of a pair to the other, unless an operation pairs them otherwise.
const USUAL_GAP: u32 = 8;

/// Operations in the order that they run. Each is there if the matrix that it writes is present.
///
/// A thread of the epilogue has a pair of features: a gate and its up projection, or two channels that RoPE turns.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Fusion {
    pub(crate) norm: Norm,
    bias: AddBias,
    activate: Activate,
    rope: Rope,
    store: KvCacheStore,
    /// The first feature that goes to the KV cache.
    first_cached: u32,
    /// The features go in runs of twice this many, and a pair is one of each half.
    pub(crate) gap: u32,
}

/// The first column of `all` that is in `part`, if that is some of its columns.
fn first_column(part: &Matrix, all: &Matrix) -> Option<u64> {
    let first = part.address.checked_sub(all.address)? / all.dtype.bytes();
    let is_alike = (part.rows, part.stride, part.dtype) == (all.rows, all.stride, all.dtype);
    (is_alike && first + part.cols <= all.cols).then_some(first)
}

fn is_same(part: &Matrix, all: &Matrix) -> bool {
    part.cols == all.cols && first_column(part, all) == Some(0)
}

impl Fusion {
    /// The layer alone.
    pub const NONE: Self = {
        const NO: Matrix = Matrix::ABSENT;
        let [input, gain, bias, out, normalized, scales] = [NO; 6];
        Self {
            norm: Norm { input, gain, bias, out, normalized, scales, epsilon: 0.0, offset: 0.0, centers: false },
            bias: AddBias { bias, out },
            activate: Activate { gate: NO, up: NO, out, function: crate::Activation::Relu, is_last_reader: false },
            rope: Rope { heads: NO, angles: NO, positions: NO, head_dim: 0, inverse: false },
            store: KvCacheStore { source: NO, slots: NO, cache: NO },
            first_cached: 0,
            gap: USUAL_GAP,
        }
    };

    /// Adds a norm of f32 rows that computes the layer's input, if that is what this one does.
    pub fn with_norm(self, layer: &Linear, norm: Norm) -> Option<Self> {
        let is_plain = norm.input.is_present()
            && norm.input.has_aligned_rows()
            && norm.gain.has_aligned_rows()
            && !norm.normalized.is_present()
            && !norm.scales.is_present();
        let fits =
            norm.input.dtype == DType::F32 && norm.gain.cols == norm.out.cols && is_same(&norm.out, &layer.input);
        (is_plain && fits).then_some(Self { norm, ..self })
    }

    /// Adds a bias for the whole of a bf16 output, if this is one.
    pub fn with_bias(self, layer: &Linear, bias: AddBias) -> Option<Self> {
        (bias.out.dtype == DType::Bf16 && is_same(&bias.out, &layer.out)).then_some(Self { bias, ..self })
    }

    /// Adds an activation whose gate and up projection are the halves of the output, if this is one.
    pub fn with_activation(self, layer: &Linear, activate: Activate) -> Option<Self> {
        let (gap, halves) =
            (activate.gate.cols, [activate.gate, activate.up].map(|own| first_column(&own, &layer.out)));
        let fits = halves == [Some(0), Some(gap)] && 2 * gap == layer.out.cols;
        self.with_gap(layer, gap).filter(|_| fits).map(|this| Self { activate, ..this })
    }

    /// Adds a RoPE that turns whole heads at the start of the output, if this is one.
    pub fn with_rope(self, layer: &Linear, rope: Rope) -> Option<Self> {
        let is_whole = rope.angles.cols == rope.head_dim.into() && rope.positions.is_present() && !rope.inverse;
        let fits = is_whole && first_column(&rope.heads, &layer.out) == Some(0);
        self.with_gap(layer, rope.angles.cols / 2).filter(|_| fits).map(|this| Self { rope, ..this })
    }

    /// Adds a store of some of the output's columns, whose slots lie as the RoPE's positions do, if this is one.
    pub fn with_store(self, layer: &Linear, store: KvCacheStore) -> Option<Self> {
        let first =
            first_column(&store.source, &layer.out).filter(|_| store.slots.stride == self.rope.positions.stride);
        first.map(|first| Self { store, first_cached: first as u32, ..self })
    }

    fn with_gap(self, layer: &Linear, gap: u64) -> Option<Self> {
        let is_free = !self.activate.out.is_present() && !self.rope.heads.is_present();
        let fits = gap > 0 && gap.is_multiple_of(USUAL_GAP.into()) && layer.out.cols.is_multiple_of(2 * gap);
        (is_free && fits).then_some(Self { gap: gap as u32, ..self })
    }

    /// A token's position, if there is a RoPE.
    ///
    /// # Safety
    ///
    /// The positions are live, and have this token.
    #[inline(always)]
    pub(crate) unsafe fn position(&self, token: u64) -> u32 {
        if self.rope.heads.is_present() { self.rope.positions.known(DType::U32).bits(token, 0) } else { 0 }
    }

    /// Starts bringing the angles of a position into L2. Each eight threads have the same one.
    ///
    /// # Safety
    ///
    /// The angles are allocated.
    #[inline(always)]
    pub(crate) unsafe fn prefetch_angles(&self, position: u32) {
        let (angles, col) = (self.rope.angles.known(DType::F32), u64::from(thread_index() % 8 * 32));
        if u64::from(position) < angles.rows && col < angles.cols && thread_index() < 64 {
            prefetch_line(angles.at(position.into(), col));
        }
    }

    /// Stores the sums of a feature and of its partner, and all that follows from them.
    ///
    /// # Safety
    ///
    /// All matrices are live, the output has this token, and no other thread has this pair of it.
    #[inline(always)]
    pub(crate) unsafe fn finish(&self, layer: &Linear, token: u64, feature: u32, sums: [f32; 2]) {
        let features = [feature, feature + self.gap].map(u64::from);
        if layer.out.dtype == DType::F32 {
            return (0..2).for_each(|half| layer.put(token, features[half], sums[half]));
        }
        let position = self.position(token);
        let rounded = |value: f32| f32::from_bits(pack_bf16(0.0, value));
        let mut values = sums.map(rounded);
        for half in 0..2 {
            if features[half] < self.bias.out.cols {
                values[half] = rounded(values[half] + self.bias.bias.known(DType::F32).get(0, features[half]));
            }
        }
        if self.activate.out.is_present() {
            let hidden = self.activate.function.value(values[0]) * values[1];
            self.activate.out.known(DType::Bf16).set(token, features[0], hidden);
        }
        if features[0] < self.rope.heads.cols {
            let angles = self.rope.angles.known(DType::F32);
            let position = position % (angles.rows as u32).max(1);
            let col = feature % self.gap.max(1);
            let ([x, y], [cos, sin]) =
                (values, [col, col + self.gap].map(|col| angles.get(position.into(), col.into())));
            values = [fma(x, cos, -(y * sin)), fma(y, cos, x * sin)];
        }
        for half in 0..2 {
            if features[half] < layer.out.cols {
                layer.out.known(DType::Bf16).set(token, features[half], values[half]);
            }
        }
        let store = &self.store;
        let cols = [feature, feature + self.gap].map(|own| own.wrapping_sub(self.first_cached));
        if cols[0].min(cols[1]) < store.source.cols as u32 {
            // Sharing the positions' stride spares the main loop a register.
            let slot = Matrix { stride: self.rope.positions.stride, ..store.slots }.known(DType::U32).bits(token, 0);
            for half in 0..2 {
                if cols[half] < store.source.cols as u32 && slot < store.cache.rows as u32 {
                    store.cache.known(DType::Bf16).set(slot.into(), cols[half].into(), values[half]);
                }
            }
        }
    }
}
