use crate::PerItem;
use crate::matrix::{CHUNK, DType, Matrix};
use crate::recurrence::{Line, gates_of, own_state};

/// The sizes of a gated DeltaNet's heads. Neighbouring value heads share a query and a key.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaHeads {
    /// The heads of queries and keys.
    pub key_heads: u32,
    /// A multiple of those.
    pub value_heads: u32,
    /// A multiple of 8, up to [`MAX_STATE_SIDE`](crate::MAX_STATE_SIDE).
    pub key_dim: u32,
    /// Likewise.
    pub value_dim: u32,
}

impl DeltaHeads {
    /// The channels of all queries, and of all keys.
    #[inline(always)]
    pub fn key_width(self) -> u64 {
        u64::from(self.key_heads) * u64::from(self.key_dim)
    }

    /// The channels of all values.
    #[inline(always)]
    pub fn value_width(self) -> u64 {
        u64::from(self.value_heads) * u64::from(self.value_dim)
    }

    /// The value heads of one key.
    #[inline(always)]
    pub fn group(self) -> u32 {
        (self.value_heads / self.key_heads.max(1)).max(1)
    }

    /// A token's query or key for a value head, in bf16.
    #[inline(always)]
    pub(super) fn key_of(self, all: Matrix, row: u64, head: u64) -> Matrix {
        let width = self.key_dim.into();
        all.known(DType::Bf16).window(row, u64::from(head as u32 / self.group()) * width, 1, width)
    }

    /// A token's channels of a value head.
    #[inline(always)]
    pub(super) fn value_of(self, all: Matrix, row: u64, head: u64) -> Matrix {
        all.window(row, head * u64::from(self.value_dim), 1, self.value_dim.into())
    }
}

/// The recurrence of a gated DeltaNet (Yang et al. 2024). For each token, a head's state `S` of keys x values becomes `α S`.
/// Then `e = v - Sᵀ k`, `S = fma(β * e, k, S)`, and the output is `Sᵀ q`. A dot product has 32 sums, by an element's
/// place modulo 32. Each eight are added in turn, and those four in pairs.
///
/// `S` starts and is kept as in a [`CausalConv`](super::CausalConv).
/// The rows of queries and keys start on 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    /// (sequences x window) x their channels, bf16.
    pub queries: Matrix,
    /// The same shape, bf16.
    pub keys: Matrix,
    /// tokens x their channels, bf16.
    pub values: Matrix,
    /// From [`DeltaGates`](super::DeltaGates).
    pub gates: Matrix,
    /// With a state: sequences x 1, u32.
    pub slots: Matrix,
    /// With a state: tokens x 1, u32.
    pub positions: Matrix,
    /// Optional, updated: slots x (key_dim / 8 x the values' channels x 8), f32, so that a thread moves whole chunks.
    pub state: Matrix,
    /// Output: the shape of `values`, bf16.
    pub out: Matrix,
    /// Optional output, for the backward pass: `e`, the same shape, f32.
    pub errors: Matrix,
    /// Their sizes.
    pub heads: DeltaHeads,
    /// The tokens of a sequence.
    pub window: u32,
}

/// A [`DeltaRule`]'s kernel. The columns of `S` never meet, so each has `LANES` threads of its own.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct DeltaScan<const LANES: u64>(pub DeltaRule);

// A long scan has few threads, which small blocks spread over all multiprocessors.
per_item_entry!(delta_scan: DeltaScan<4>, threads = 128, resident = 3);

impl<const LANES: u64> PerItem for DeltaScan<LANES> {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.0.values.rows / u64::from(self.0.window).max(1), self.0.values.cols * LANES)
    }

    #[inline(always)]
    unsafe fn item(&self, sequence: u64, item: u64) {
        let (op, heads, col) = (&self.0, self.0.heads, item / LANES);
        let [values, out] = [op.values, op.out].map(|own| own.known(DType::Bf16));
        let (head, first) = (col / u64::from(heads.value_dim).max(1), sequence * u64::from(op.window));
        let state = own_state(op.state, [op.slots, op.positions], sequence, first);
        let place = |at: u64| at * values.cols + col * CHUNK as u64;
        Line::<LANES>::with(
            heads.key_dim,
            item,
            #[inline(always)]
            |mut line| {
                if let Some((own, true)) = state {
                    line.for_chunks(
                        #[inline(always)]
                        |_, at, chunk| *chunk = own.load(0, place(at)),
                    );
                }
                for row in first..first + u64::from(op.window) {
                    let ([decay, beta], key) = (gates_of(op.gates, row, head), heads.key_of(op.keys, row, head));
                    line.scale(decay);
                    let error = values.get(row, col) - line.dot(key);
                    line.add(beta * error, key);
                    let read = line.dot(heads.key_of(op.queries, row, head));
                    if line.is_leader() {
                        out.set(row, col, read);
                        if op.errors.is_present() {
                            op.errors.known(DType::F32).set(row, col, error);
                        }
                    }
                }
                if let Some((own, _)) = state {
                    line.for_chunks(
                        #[inline(always)]
                        |_, at, chunk| own.store(0, place(at), *chunk),
                    );
                }
            },
        );
    }
}
