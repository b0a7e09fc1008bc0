//! One thread's part of a GEMV, in tiles of rows and tokens whose sums stay in registers.

use std::ops::Range;

use tb_kernels::ops::Linear;

use super::format::{Format, STEP_BYTES};
#[cfg(target_arch = "x86_64")]
use super::register::{Avx2, Avx512};
use super::register::{LANES, Place, Portable, Register};
use crate::backend::cpu::simd::prefetch;
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::tier::Instructions;
use crate::backend::cpu::tier::Tier;
use crate::types::Matrix;

/// The most rows in a tile. Every other number of rows divides it.
pub const MAX_ROWS: u64 = 8;

/// How far ahead of each row a prefetch goes.
const PREFETCH_BYTES: u64 = 512;

/// Repeats a block for each index below a constant. In a loop that LLVM chose not to unroll, the sums would go to memory.
macro_rules! unrolled {
    ($index:ident < $count:ident, $body:block) => {
        const { assert!($count <= 8, "only so many indices are listed") };
        unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:ident, $body:block, $($value:literal)*) => {
        $(if const { $value < $count } {
            let $index = $value % $count;
            $body
        })*
    };
}

/// The most tokens in a tile.
pub fn max_tokens<F: Format>(tier: Tier) -> usize {
    if has_32_registers(tier) { 8 } else { F::TILE.tokens }
}

/// The first CPUs with AVX-512 lack VNNI, and run the AVX2 code.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has several kinds of registers"))]
pub fn has_32_registers(tier: Tier) -> bool {
    #[cfg(target_arch = "x86_64")]
    return tier.instructions() == Instructions::Avx512 && is_x86_feature_detected!("avx512vnni");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Some features of a layer, for one tile of tokens.
pub struct Task<'a, F: Format> {
    /// The weights.
    pub format: F,
    /// The shapes and the output.
    pub layer: Linear,
    pub features: Range<u64>,
    pub first_token: u64,
    /// For each step, the inputs of each token.
    pub inputs: &'a [F::Inputs],
}

impl<F: Format> Task<'_, F> {
    /// Computes and stores its outputs.
    ///
    /// # Safety
    ///
    /// The weights and the output have these features and tokens in host memory, and no other thread uses those outputs.
    /// The tokens are from 1 to [`max_tokens`].
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has a faster way"))]
    pub unsafe fn run(self, tier: Tier) {
        // SAFETY: the caller guarantees the task, and a `Tier` exists only if the CPU has its instructions.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if tier.instructions() != Instructions::Scalar {
                return if has_32_registers(tier) { self.with_avx512() } else { self.with_avx2() };
            }
            self.with_16_registers::<Portable>();
        }
    }

    fn tokens(&self) -> usize {
        self.inputs.len() * F::STEP / self.layer.input.cols as usize
    }

    /// # Safety
    ///
    /// The CPU has the target features that are enabled here, and the task is as [`Self::run`] requires.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
    unsafe fn with_avx512(self) {
        // SAFETY: the caller guarantees the task, and this function's target features cover the register.
        unsafe {
            match self.tokens() {
                1 => self.in_tiles::<Avx512, 1, 4>(),
                2 => self.in_tiles::<Avx512, 2, 4>(),
                3 => self.in_tiles::<Avx512, 3, 2>(),
                4 => self.in_tiles::<Avx512, 4, 2>(),
                5 => self.in_tiles::<Avx512, 5, 2>(),
                6 => self.in_tiles::<Avx512, 6, 2>(),
                7 => self.in_tiles::<Avx512, 7, 2>(),
                _ => self.in_tiles::<Avx512, 8, 2>(),
            }
        }
    }

    /// # Safety
    ///
    /// The CPU has the target features that are enabled here, and the task is as [`Self::run`] requires.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn with_avx2(self) {
        // SAFETY: the caller guarantees the task, and this function's target features cover the register.
        unsafe { self.with_16_registers::<Avx2>() }
    }

    /// # Safety
    ///
    /// The CPU has the instructions of `V`, and the task is as [`Self::run`] requires.
    #[inline(always)]
    unsafe fn with_16_registers<V: Register>(self) {
        // SAFETY: the caller guarantees the task and the instructions.
        unsafe {
            match self.tokens() {
                1 => self.in_tiles::<V, 1, 4>(),
                2 => self.in_tiles::<V, 2, 2>(),
                3 => self.in_formats_tiles::<V, 3>(),
                4 => self.in_formats_tiles::<V, 4>(),
                5 => self.in_formats_tiles::<V, 5>(),
                6 => self.in_formats_tiles::<V, 6>(),
                7 => self.in_formats_tiles::<V, 7>(),
                _ => self.in_formats_tiles::<V, 8>(),
            }
        }
    }

    /// Takes as many rows as [`Format::TILE`] has. The constant conditions keep unused tiles from being compiled.
    ///
    /// # Safety
    ///
    /// The CPU has the instructions of `V`, the task is as [`Self::run`] requires, and it has `TOKENS` tokens.
    #[inline(always)]
    unsafe fn in_formats_tiles<V: Register, const TOKENS: usize>(&self) {
        // SAFETY: the caller guarantees the task and the instructions.
        unsafe {
            if const { TOKENS > F::TILE.tokens } {
                unreachable!("`max_tokens` bounds a task")
            } else if const { F::TILE.rows == 2 } {
                self.in_tiles::<V, TOKENS, 2>();
            } else {
                self.in_tiles::<V, TOKENS, 1>();
            }
        }
    }

    /// Cuts the features into one run for each row of a tile. Each run is then one long stream, and a core fetches from
    /// several streams faster than from one. The features that remain get a tile each.
    ///
    /// # Safety
    ///
    /// The CPU has the instructions of `V`, the task is as [`Self::run`] requires, and it has `TOKENS` tokens.
    #[inline(always)]
    unsafe fn in_tiles<V: Register, const TOKENS: usize, const REGISTERS: usize>(&self) {
        const { assert!(MAX_ROWS.is_multiple_of((REGISTERS * V::ROWS) as u64), "or most tasks would have a remainder") };
        let (rows, Range { start, end }) = ((REGISTERS * V::ROWS) as u64, self.features.clone());
        let run = (end - start) / rows;
        let tiles = (start..start + run).map(|first| (first, run));
        for (first, spacing) in tiles.chain((start + run * rows..end).map(|first| (first, 0))) {
            // SAFETY: the caller guarantees the task, and these rows are among its features.
            let sums = unsafe { self.sums::<V, TOKENS, REGISTERS>(first, spacing) };
            unrolled!(register < REGISTERS, {
                for (token, sums) in (self.first_token..).zip(sums[register]) {
                    for (row, &total) in ((register * V::ROWS) as u64..).zip(&sums.totals()[..V::ROWS]) {
                        if row == 0 || spacing > 0 {
                            // SAFETY: the caller guarantees this output, and it is stored once.
                            unsafe { self.layer.put(token, first + row * spacing, total) };
                        }
                    }
                }
            });
        }
    }

    /// The sums of the rows `first`, `first + spacing` and so on, for each token.
    ///
    /// # Safety
    ///
    /// The CPU has the instructions of `V`, the weights have these rows in host memory, and the task `TOKENS` tokens.
    #[inline(always)]
    unsafe fn sums<V: Register, const TOKENS: usize, const REGISTERS: usize>(
        &self,
        first: u64,
        spacing: u64,
    ) -> [[V; TOKENS]; REGISTERS] {
        let [words, side] = self.format.matrices();
        let place = |matrix: Matrix, register: usize| Place {
            address: matrix.at(first + (register * V::ROWS) as u64 * spacing, 0),
            gap: spacing * matrix.stride * matrix.dtype.bytes(),
        };
        // SAFETY: the caller guarantees the instructions.
        let mut sums = [[unsafe { V::new([0; LANES]) }; TOKENS]; REGISTERS];
        for (step, inputs) in (0..).zip(self.inputs.as_chunks::<TOKENS>().0) {
            let mut weights = [None; REGISTERS];
            unrolled!(register < REGISTERS, {
                let rows = place(words, register).advanced(step * STEP_BYTES);
                // A cache line lasts two steps, so a register's rows can take turns.
                prefetch((rows.address + step % V::ROWS as u64 * rows.gap + PREFETCH_BYTES) as usize);
                // SAFETY: the caller guarantees the rows, and they have a step for each of the inputs.
                weights[register] = Some(unsafe { self.format.expand(V::load(rows), place(side, register), step) });
            });
            unrolled!(token < TOKENS, {
                unrolled!(register < REGISTERS, {
                    let weights = weights[register].expect("all were expanded");
                    sums[register][token] = F::add(sums[register][token], weights, &inputs[token]);
                });
            });
        }
        sums
    }
}
