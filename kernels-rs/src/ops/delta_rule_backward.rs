//! The backward pass of a [`DeltaRule`](super::DeltaRule), in three kernels that keep no state of any earlier token.
//!
//! Given the errors of the forward pass, and their gradients from a first scan by columns, both `S` and its gradient `D` are
//! linear in each of their rows. So a second scan by rows finds the gradients of the queries and the keys.

use super::DeltaHeads;
use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::recurrence::{Line, gates_of};

/// With `u = β e`, and dot products as in the forward pass:
///
/// - From the last token back, `D = fma(d_out, q, D)`, `d_u = Dᵀ k`, `d_v = β * d_u`, `D = fma(-d_v, k, D)`, `D = α D`.
/// - From the first token on, `S = α S`, `read = β * (S d_u)`, `S = fma(k * β, e, S)`, `d_q = S d_out`.
/// - From the last back again, with `D = fma(q, d_out, D)`: `d_k = β * (D e) - read`, `D = fma(-(k * β), d_u, D)`, `D = α D`.
///
/// Then, in eight sums each, `d_beta = e · d_u`, and the term of `ln α` is `q · d_q - β * (v · d_u)`. The value heads
/// of one key add their `d_q` and `d_k` in turn.
///
/// All rows of queries, keys, values and their gradients start on 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleBackward {
    /// As the forward pass read them, which had no state.
    pub queries: Matrix,
    /// As it read them.
    pub keys: Matrix,
    /// As it read them.
    pub values: Matrix,
    /// As it read them.
    pub gates: Matrix,
    /// As it wrote them.
    pub errors: Matrix,
    /// The shape of `values`, bf16.
    pub d_out: Matrix,
    /// Output: `d_u`, the same shape, f32.
    pub d_updates: Matrix,
    /// Output: tokens x (value heads x 2 x key_dim), f32. Each value head's `d_q` and `d_k`.
    pub d_by_head: Matrix,
    /// Output: the shape of `queries`, bf16.
    pub d_queries: Matrix,
    /// Output: the same.
    pub d_keys: Matrix,
    /// Output: the shape of `values`, bf16.
    pub d_values: Matrix,
    /// Output: the shape of `gates`, f32. Each head's term and `d_beta`.
    pub d_gates: Matrix,
    /// Their sizes.
    pub heads: DeltaHeads,
    /// The tokens of a sequence.
    pub window: u32,
}

/// Its two scans, which run in the order of their numbers, with so many threads for each line of the state.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaBackwardScan<const NUMBER: u32, const LANES: u64>(pub DeltaRuleBackward);

/// The sums that follow the scans.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaBackwardSums(pub DeltaRuleBackward);

per_item_entry!(delta_backward_columns: DeltaBackwardScan<0, 4>, threads = 128, resident = 3);
per_item_entry!(delta_backward_rows: DeltaBackwardScan<1, 4>, threads = 128, resident = 3);
per_item_entry!(delta_backward_sums: DeltaBackwardSums);

impl DeltaRuleBackward {
    #[inline(always)]
    fn sequences(&self) -> u64 {
        self.values.rows / u64::from(self.window).max(1)
    }

    #[inline(always)]
    fn rows_of(&self, sequence: u64) -> core::ops::Range<u64> {
        sequence * u64::from(self.window)..(sequence + 1) * u64::from(self.window)
    }

    /// A token's `d_q` and `d_k` in a value head.
    #[inline(always)]
    fn of_head(&self, row: u64, head: u64) -> [Matrix; 2] {
        let width = u64::from(self.heads.key_dim);
        [0, 1].map(|which| self.d_by_head.known(DType::F32).window(row, (2 * head + which) * width, 1, width))
    }

    /// A token's `e` and `d_u` in a value head.
    #[inline(always)]
    fn errors_of(&self, row: u64, head: u64) -> [Matrix; 2] {
        [self.errors, self.d_updates].map(|all| self.heads.value_of(all.known(DType::F32), row, head))
    }
}

impl<const LANES: u64> PerItem for DeltaBackwardScan<0, LANES> {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.0.sequences(), self.0.values.cols * LANES)
    }

    #[inline(always)]
    unsafe fn item(&self, sequence: u64, item: u64) {
        let (op, heads, col) = (&self.0, self.0.heads, item / LANES);
        let head = col / u64::from(heads.value_dim).max(1);
        Line::<LANES>::with(
            heads.key_dim,
            item,
            #[inline(always)]
            |mut line| {
                for row in op.rows_of(sequence).rev() {
                    let ([decay, beta], key) = (gates_of(op.gates, row, head), heads.key_of(op.keys, row, head));
                    line.add(op.d_out.known(DType::Bf16).get(row, col), heads.key_of(op.queries, row, head));
                    let d_update = line.dot(key);
                    line.add(-(beta * d_update), key);
                    line.scale(decay);
                    if line.is_leader() {
                        op.d_updates.known(DType::F32).set(row, col, d_update);
                        op.d_values.known(DType::Bf16).set(row, col, beta * d_update);
                    }
                }
            },
        );
    }
}

impl<const LANES: u64> PerItem for DeltaBackwardScan<1, LANES> {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.0.sequences(), self.0.d_by_head.cols / 2 * LANES)
    }

    #[inline(always)]
    unsafe fn item(&self, sequence: u64, item: u64) {
        let (op, heads, width) = (&self.0, self.0.heads, u64::from(self.0.heads.key_dim).max(1));
        let (head, own) = (item / LANES / width, item / LANES % width);
        let d_out = |row| heads.value_of(op.d_out.known(DType::Bf16), row, head);
        Line::<LANES>::with(
            heads.value_dim,
            item,
            #[inline(always)]
            |mut line| {
                for row in op.rows_of(sequence) {
                    let ([decay, beta], [error, d_update], [d_query, d_key]) =
                        (gates_of(op.gates, row, head), op.errors_of(row, head), op.of_head(row, head));
                    line.scale(decay);
                    let read = beta * line.dot(d_update);
                    line.add(heads.key_of(op.keys, row, head).get(0, own) * beta, error);
                    let found = line.dot(d_out(row));
                    if line.is_leader() {
                        d_query.set(0, own, found);
                        d_key.set(0, own, read);
                    }
                }
            },
        );
        Line::<LANES>::with(
            heads.value_dim,
            item,
            #[inline(always)]
            |mut line| {
                for row in op.rows_of(sequence).rev() {
                    let ([decay, beta], [error, d_update], [_, d_key]) =
                        (gates_of(op.gates, row, head), op.errors_of(row, head), op.of_head(row, head));
                    line.add(heads.key_of(op.queries, row, head).get(0, own), d_out(row));
                    let written = beta * line.dot(error);
                    line.add(-(heads.key_of(op.keys, row, head).get(0, own) * beta), d_update);
                    line.scale(decay);
                    if line.is_leader() {
                        d_key.set(0, own, written - d_key.get(0, own));
                    }
                }
            },
        );
    }
}

/// The dot product of two vectors of whole chunks, in eight sums by an element's place in its chunk, which are then added in turn.
///
/// # Safety
///
/// Both are live, equally long, and start on 16 bytes.
#[inline(always)]
unsafe fn dot(a: Matrix, b: Matrix) -> f32 {
    let mut sums = [0.0; CHUNK];
    for col in (0..a.chunks().1).map(|chunk| chunk * CHUNK as u64) {
        let (a, b) = (a.load_aligned(0, col), b.load_aligned(0, col));
        sums = chunk_of(|i| fma(a[i], b[i], sums[i]));
    }
    (0..CHUNK).fold(0.0, |total, i| total + sums[i])
}

impl PerItem for DeltaBackwardSums {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.0.values.rows, self.0.heads.value_heads.into())
    }

    #[inline(always)]
    unsafe fn item(&self, row: u64, head: u64) {
        let (op, heads, d_gates) = (&self.0, self.0.heads, self.0.d_gates.known(DType::F32));
        let ([_, beta], [error, d_update]) = (gates_of(op.gates, row, head), op.errors_of(row, head));
        let written = beta * dot(heads.value_of(op.values.known(DType::Bf16), row, head), d_update);
        d_gates.set(row, 2 * head, dot(heads.key_of(op.queries, row, head), op.of_head(row, head)[0]) - written);
        d_gates.set(row, 2 * head + 1, dot(error, d_update));
        let group = u64::from(heads.group());
        for chunk in 0..if head.is_multiple_of(group) { heads.key_dim / CHUNK as u32 } else { 0 } {
            let (col, mut sums) = (u64::from(chunk) * CHUNK as u64, [[0.0; CHUNK]; 2]);
            for member in head..head + group {
                let [d_query, d_key] = op.of_head(row, member);
                let more = [d_query.load_aligned(0, col), d_key.load_aligned(0, col)];
                sums = [chunk_of(|i| sums[0][i] + more[0][i]), chunk_of(|i| sums[1][i] + more[1][i])];
            }
            heads.key_of(op.d_queries, row, head).store(0, col, sums[0]);
            heads.key_of(op.d_keys, row, head).store(0, col, sums[1]);
        }
    }
}
