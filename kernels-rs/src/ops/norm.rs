use crate::intrinsics::*;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::reduce::{RowThreads, Warp, add_inside};
use crate::{Kernel, PerRow, RowReducer, SLOTS};

/// RMS or layer normalization, of each run of a row that is as long as the gain.
///
/// With sums in the order of [`SLOTS`], `x = input - sum(input) / width` if it centers, and else the input. Then
/// `scale = 1 / sqrt(sum(fma(x, x)) / width + epsilon)`, and the result is `(x * scale) * (gain + offset) + bias`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Optional: the shape of `out`, any float. Without it, a bf16 `out` is its own input.
    pub input: Matrix,
    /// 1 x width, f32.
    pub gain: Matrix,
    /// Optional: 1 x width, f32.
    pub bias: Matrix,
    /// Output: tokens x (runs x width). In bf16 it is the result; in f32 the result is added to it.
    pub out: Matrix,
    /// Optional output, for the backward pass: `x * scale`, bf16.
    pub normalized: Matrix,
    /// Optional output, for the backward pass: `scale`, tokens x runs, f32.
    pub scales: Matrix,
    /// Keeps an all-zero row finite.
    pub epsilon: f32,
    /// Added to the gain.
    pub offset: f32,
    /// Whether the mean is taken out first.
    pub centers: bool,
}

per_row_entry!(norm: Norm);

impl PerRow for Norm {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.out.rows * (self.out.cols / self.gain.cols.max(1)), self.gain.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, index: u64) {
        let run = self.run_at(index);
        let (input, mut mean) = (run.input, 0.0);
        if self.centers {
            let [sum] = T::sum(input.cols, |col, [sums]| {
                let x = input.load(0, col);
                add_inside(&input, col, sums, |i, sum| sum + x[i]);
            });
            mean = sum / input.cols as f32;
        }
        let [squares] = T::sum(input.cols, |col, [sums]| {
            let x = input.load(0, col);
            add_inside(&input, col, sums, |i, sum| fma(x[i] - mean, x[i] - mean, sum));
        });
        run.finish::<T>([mean, run.scale(squares)]);
    }
}

/// One run's part of a matrix, which may be absent.
#[inline(always)]
pub(super) fn run_of(matrix: Matrix, place: RunPlace, width: u64) -> Matrix {
    if matrix.is_present() { matrix.window(place.row, place.run * width, 1, width) } else { matrix }
}

/// Where a run lies.
#[derive(Clone, Copy)]
pub(super) struct RunPlace {
    pub row: u64,
    /// Runs before it in its row.
    pub run: u64,
}

/// The place of the `index`-th of all runs.
#[inline(always)]
pub(super) fn place_of_run(index: u64, cols: u64, width: u64) -> RunPlace {
    let runs = if cols == width { 1 } else { (cols / width.max(1)).max(1) };
    if runs == 1 { RunPlace { row: index, run: 0 } } else { RunPlace { row: index / runs, run: index % runs } }
}

impl Norm {
    /// This operation, cut down to one run.
    #[inline(always)]
    fn run_at(&self, index: u64) -> Self {
        let (width, place) = (self.gain.cols, place_of_run(index, self.out.cols, self.gain.cols));
        let input = if self.input.is_present() { self.input } else { self.out };
        let [input, out, normalized] =
            [input, self.out, self.normalized.known(DType::Bf16)].map(|all| run_of(all, place, width));
        Self { input, out, normalized, scales: run_of(self.scales.known(DType::F32), place, 1), ..*self }
    }

    /// The same for a row that is one run, from f32 to bf16, with nothing kept for the backward pass.
    #[inline(always)]
    pub(crate) fn whole_row(&self, row: u64) -> Self {
        let own = |all: Matrix, dtype| all.known(dtype).window(row, 0, 1, self.gain.cols);
        Self { input: own(self.input, DType::F32), out: own(self.out, DType::Bf16), ..*self }
    }

    /// The scale of an operation of one run, from its sum of squares.
    #[inline(always)]
    fn scale(&self, squares: f32) -> f32 {
        1.0 / sqrt(squares / self.input.cols as f32 + self.epsilon)
    }

    /// The mean and the scale of an operation of one run, whose input is f32.
    ///
    /// # Safety
    ///
    /// The block's first [`SLOTS`] threads call it, with a live input, and have a word of shared memory for each.
    #[inline(always)]
    pub(crate) unsafe fn statistics_by_block(&self) -> [f32; 2] {
        let input = self.input.known(DType::F32);
        let mean = if self.centers { sum_by_block(&input, |sum, x| sum + x) / input.cols as f32 } else { 0.0 };
        [mean, self.scale(sum_by_block(&input, |sum, x| fma(x - mean, x - mean, sum)))]
    }

    /// Starts bringing the gain and the bias into L2.
    ///
    /// # Safety
    ///
    /// They are allocated.
    #[inline(always)]
    pub(crate) unsafe fn prefetch_by_block(&self) {
        let col = u64::from(thread_index()) * 32;
        let prefetch = |row: Matrix| (col < row.cols).then(|| prefetch_line(row.known(DType::F32).at(0, col)));
        prefetch(self.gain);
        prefetch(self.bias);
    }

    /// The input and the gain of a chunk of an operation of one run.
    ///
    /// # Safety
    ///
    /// Both are live and f32, start on 16 bytes, and have the whole chunk.
    #[inline(always)]
    pub(crate) unsafe fn aligned_operands(&self, col: u64) -> [[f32; CHUNK]; 2] {
        [self.input.address, self.gain.address].map(|row| {
            let ([a, b, c, d], [e, f, g, h]) = (load_128(row + 4 * col), load_128(row + 4 * col + 16));
            [a, b, c, d, e, f, g, h].map(f32::from_bits)
        })
    }

    /// `x * scale` and the result, from the input and the gain of a chunk of an operation of one run.
    ///
    /// # Safety
    ///
    /// Any bias is live, and has that column.
    #[inline(always)]
    pub(crate) unsafe fn results(
        &self,
        col: u64,
        [x, gain]: [[f32; CHUNK]; 2],
        [mean, scale]: [f32; 2],
    ) -> ([f32; CHUNK], [f32; CHUNK]) {
        let normalized = chunk_of(|i| (x[i] - mean) * scale);
        let mut result = chunk_of(|i| normalized[i] * (gain[i] + self.offset));
        if self.bias.is_present() {
            let bias = self.bias.known(DType::F32).load(0, col);
            result = chunk_of(|i| result[i] + bias[i]);
        }
        (normalized, result)
    }

    /// Normalizes and stores an operation of one run.
    ///
    /// # Safety
    ///
    /// The matrices are live, and just the threads of one `T` call it for this run.
    #[inline(always)]
    unsafe fn finish<T: RowThreads>(&self, [mean, scale]: [f32; 2]) {
        T::for_chunks(self.input.cols, |col| {
            let operands = [self.input.load(0, col), self.gain.known(DType::F32).load(0, col)];
            let (normalized, result) = self.results(col, operands, [mean, scale]);
            if self.out.dtype == DType::F32 {
                let old = self.out.known(DType::F32).load(0, col);
                self.out.known(DType::F32).store(0, col, chunk_of(|i| old[i] + result[i]));
            } else {
                self.out.known(DType::Bf16).store(0, col, result);
            }
            if self.normalized.is_present() {
                self.normalized.store(0, col, normalized);
            }
        });
        if self.scales.is_present() && T::is_leader() {
            self.scales.set(0, 0, scale);
        }
    }
}

/// [`Norm`] of an f32 input with a thread for each slot, which gives the same bits. One warp would wait for each of
/// a long row's loads in turn.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct NormByBlock(pub Norm);

entry!(norm_by_block: NormByBlock, threads = SLOTS as u32, resident = 4, shared = 4 * SLOTS as u32,
    blocks = |this| this.0.extent().0);

impl Kernel for NormByBlock {
    #[inline(always)]
    unsafe fn run(&self) {
        let mut run = self.0.run_at(block_index().into());
        run.input = run.input.known(DType::F32);
        run.finish::<Block>(run.statistics_by_block());
    }

    #[inline(always)]
    unsafe fn prefetch(&self) {
        self.0.prefetch_by_block();
    }
}

/// Sums a row in the order of [`SLOTS`], with a thread for each slot.
///
/// # Safety
///
/// The block's first [`SLOTS`] threads call it, with a live row of f32, and have a word of shared memory for each.
#[inline(always)]
unsafe fn sum_by_block(row: &Matrix, add: impl Fn(f32, f32) -> f32) -> f32 {
    const IN_FLIGHT: usize = 16;
    let (mut first, mut sum, slots) = (u64::from(fresh_thread_index()), 0.0, SharedFloats(shared_base()));
    while first < row.cols {
        let (address, left) = (row.at(0, first), (row.cols - first).min((IN_FLIGHT * SLOTS) as u64) as u32);
        let mut values = [0.0; IN_FLIGHT];
        let inside = || (0..IN_FLIGHT).filter(|&step| ((step * SLOTS) as u32) < left);
        inside().for_each(|step| values[step] = f32::from_bits(load_32(address + (4 * step * SLOTS) as u64)));
        inside().for_each(|step| sum = add(sum, values[step]));
        first += (IN_FLIGHT * SLOTS) as u64;
    }
    // The first barrier lets all threads finish reading the slots of an earlier sum.
    sync_first::<{ SLOTS as u32 }>();
    slots.set(thread_index(), sum);
    sync_first::<{ SLOTS as u32 }>();
    // Every warp folds all slots in the same order, so every thread gets the same total.
    Warp::sum(SLOTS as u64, |col, [own]| *own = chunk_of(|i| slots.get(col as u32 + i as u32)))[0]
}

struct Block;

impl RowThreads for Block {
    #[inline(always)]
    fn is_leader() -> bool {
        thread_index() == 0
    }

    #[inline(always)]
    fn for_chunks(cols: u64, mut visit: impl FnMut(u64)) {
        let mut col = u64::from(thread_index()) * CHUNK as u64;
        while col < cols {
            visit(col);
            col += (SLOTS * CHUNK) as u64;
        }
    }
}
