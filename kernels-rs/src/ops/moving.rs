#![allow(missing_docs)]
use crate::PerItem;
use crate::intrinsics::{fma, sqrt};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::select::highest_two;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Moving {
    pub gradient: Matrix,
    pub mask: Matrix,
    pub weights: Matrix,
    pub master: Matrix,
    pub momentum: Matrix,
    pub variance: Matrix,
    pub rate: f32,
    pub decays: [f32; 2],
    pub is_first: bool,
    pub pull: f32,
    pub shrink: f32,
    pub leak: f32,
    pub sticky: f32,
    pub by_variance: bool,
    pub reselect: bool,
}
per_item_entry!(moving: Moving, resident = 2);
impl PerItem for Moving {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.master.chunks()
    }
    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let col = index * CHUNK as u64;
        let (master, momentum, variance, mask) = (
            self.master.known(DType::F32),
            self.momentum.known(DType::Bf16),
            self.variance.known(DType::Bf16),
            self.mask.known(DType::U8),
        );
        let g = self.gradient.known(DType::F32).load(0, col);
        let (w, m, v) = if self.is_first {
            (self.weights.load(0, col), [0.0; 8], [0.0; 8])
        } else {
            (master.load(0, col), momentum.load(0, col), variance.load(0, col))
        };
        let mut kept = mask.bits(0, 2 * index) | mask.bits(0, 2 * index + 1) << 4;
        let [a, b] = self.decays;
        let m = chunk_of(|i| fma(a, m[i], (1.0 - a) * g[i]));
        let v = chunk_of(|i| fma(b, v[i], (1.0 - b) * g[i] * g[i]));
        let w = chunk_of(|i| fma(-self.rate, m[i] / (sqrt(v[i]) + 1e-15), w[i]));
        let w = chunk_of(|i| {
            if kept >> i & 1 == 1 {
                w[i]
            } else {
                (w[i].abs() * (1.0 - self.pull) - self.shrink).max(0.0).copysign(w[i])
            }
        });
        if self.reselect {
            let s = chunk_of(|i| {
                w[i] * w[i]
                    * if self.by_variance { v[i] } else { 1.0 }
                    * if kept >> i & 1 == 1 { self.sticky } else { 1.0 }
            });
            let key = |i: usize| s[i].to_bits();
            kept = highest_two([key(0), key(1), key(2), key(3)]) | highest_two([key(4), key(5), key(6), key(7)]) << 4;
            mask.set_bits(0, 2 * index, kept & 15);
            mask.set_bits(0, 2 * index + 1, kept >> 4);
        }
        master.store(0, col, w);
        momentum.store(0, col, m);
        variance.store(0, col, v);
        self.weights.store(
            0,
            col,
            chunk_of(|i| {
                if kept >> i & 1 == 1 {
                    w[i]
                } else if self.leak > 0.0 {
                    w[i] * self.leak
                } else {
                    0.0
                }
            }),
        );
    }
}
