use crate::flash::*;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::scheduler::{CausalTile, CausalTiles, TileOrder};
use crate::tile_gemm::{TensorCores, TileGemm, WHOLE};
use crate::{Entry, Kernel, panel};

/// Causal attention within consecutive windows of tokens. With fewer KV heads than query heads it is grouped-query
/// attention (GQA): each group of neighbouring query heads shares one KV head.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// tokens x (heads x head_dim), bf16.
    pub queries: Matrix,
    /// (`past` + tokens) x (KV heads x head_dim), bf16.
    pub keys: Matrix,
    /// The shape of `keys`, bf16.
    pub values: Matrix,
    /// Output: the shape of `queries`, bf16.
    pub out: Matrix,
    /// Optional output, for the backward pass: [`Self::heads_in_all_windows`] x window, f32. The base-2 logarithm of
    /// each query's sum of `exp(score)`.
    pub lse: Matrix,
    /// Tokens in a window, which divides the number of tokens.
    pub window: u32,
    /// Earlier tokens of the only window, which have keys and values but no queries; a multiple of 64.
    pub past: u32,
    /// At most [`Self::MAX_HEAD_DIM`].
    pub head_dim: u32,
    /// Multiplies each score; positive.
    pub scale: f32,
    /// The most tokens that a query sees, itself included; positive.
    pub sliding_window: u32,
    /// The soft cap. Unless it is 0, a scaled score `s` becomes `cap * tanh(s / cap)`.
    pub cap: f32,
}

impl Attention {
    /// The widest head.
    pub const MAX_HEAD_DIM: u32 = 512;

    /// Whether [`FlashAttention`] can compute it: heads up to 128, no sliding window and no soft cap.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.head_dim <= 128 && self.sliding_window >= self.past + self.window && self.cap == 0.0
    }

    /// Whether a query sees the key that is so many tokens before it.
    #[inline(always)]
    pub(crate) fn sees(&self, distance: i32) -> bool {
        (distance as u32) < self.sliding_window.min(1 << 31)
    }

    /// The first key that a query sees.
    #[inline(always)]
    pub(crate) fn earliest_key(&self, query: u32) -> u32 {
        (query + 1).saturating_sub(self.sliding_window)
    }

    /// The derivative of the soft cap, given its result before scaling. A masked score is -∞, and gives 0.
    #[inline(always)]
    pub(crate) fn cap_slope(&self, capped: f32) -> f32 {
        let tanh = (capped * (self.scale / self.cap)).max(-1.0);
        fma(-tanh, tanh, 1.0)
    }

    /// Query heads in all windows.
    #[inline(always)]
    pub fn heads_in_all_windows(&self) -> u64 {
        self.queries.rows / u64::from(self.window).max(1) * self.heads()
    }

    /// The queries, keys, values and output of one of [`Self::heads_in_all_windows`].
    #[inline(always)]
    pub fn head(&self, index: u64) -> [Matrix; 4] {
        let (window, width, heads) = (u64::from(self.window), u64::from(self.head_dim), self.heads().max(1));
        let (top, head) = (index / heads * window, index % heads);
        let kv_head = head / (self.queries.cols / self.keys.cols.max(1)).max(1);
        let part = |matrix: Matrix, head: u64, rows| matrix.known(DType::Bf16).window(top, head * width, rows, width);
        let [keys, values] = [self.keys, self.values].map(|all| part(all, kv_head, u64::from(self.past) + window));
        [part(self.queries, head, window), keys, values, part(self.out, head, window)]
    }

    #[inline(always)]
    fn heads(&self) -> u64 {
        self.queries.cols / u64::from(self.head_dim).max(1)
    }
}

/// A plain [`Attention`] with an online softmax, so that scores never leave registers, for heads up to
/// `64 PANELS` wide.
///
/// A block takes 128 queries of one head, and each of its warps a strip of 16 from `STRIPS` buffers of 64.
/// Keys and values pass by 64 at a time, through two stages of shared memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct FlashAttention<const PANELS: usize, const STRIPS: usize>(pub Attention);

const QUERIES: u32 = 2 * panel::SIDE;
const KEYS: u32 = panel::SIDE;
const _: () =
    assert!(QUERIES == 2 * KEYS, "the queries fill two buffers, each of which meets the diagonal in one step");

entry!(attention_64: FlashAttention<1, 2>, threads = 4 * WARP, resident = 2, shared = 6 * panel::BYTES,
    blocks = |this| this.0.heads_in_all_windows() * u64::from(this.0.window.div_ceil(QUERIES)));
entry!(attention_128: FlashAttention<2, 1>, threads = 8 * WARP, resident = 1, shared = 12 * panel::BYTES,
    blocks = |this| this.0.heads_in_all_windows() * u64::from(this.0.window.div_ceil(QUERIES)));

impl<const PANELS: usize, const STRIPS: usize> Kernel for FlashAttention<PANELS, STRIPS>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        const { assert!(Self::THREADS / WARP * 16 * STRIPS as u32 == QUERIES, "the warps' strips cover the queries") };
        let (tiles, block) = (self.0.window.div_ceil(QUERIES), block_index());
        let order = CausalTiles { heads: self.0.heads_in_all_windows() as u32, tiles };
        let CausalTile { head, rank } = order.tile(block);
        let [queries, keys, values, out] = self.0.head(head.into());
        let first_query = (tiles - 1 - rank) * QUERIES;
        let own_buffer = if STRIPS == 1 { uniform_warp() / 4 } else { 0 };
        let own_query = |strip: usize| {
            first_query + (own_buffer + strip as u32) * panel::SIDE + fresh_thread_index() / WARP % 4 * 16
        };
        let past = self.0.past;
        let steps = (past + self.0.window.min(first_query + QUERIES)).div_ceil(KEYS);

        // Six buffers: two of queries, then keys and values for each stage.
        fill_buffer::<PANELS>(Self::THREADS, 0, &queries, first_query);
        fill_buffer::<PANELS>(Self::THREADS, 1, &queries, first_query + panel::SIDE);

        let mut softmax = [OnlineSoftmax::new(self.0.scale); STRIPS];
        let mut sums = [[[[0.0; 4]; 8]; PANELS]; STRIPS];
        let fetch = |step: u32| {
            if step < steps {
                fill_buffer::<PANELS>(Self::THREADS, 2 + step % 2 * 2, &keys, step * KEYS);
                fill_buffer::<PANELS>(Self::THREADS, 3 + step % 2 * 2, &values, step * KEYS);
            }
            cp_async_commit();
        };
        fetch(0);
        for step in 0..steps {
            TensorCores::wait_for_loads();
            let [own, keys, values] = [own_buffer, 2 + step % 2 * 2, 3 + step % 2 * 2].map(buffer::<PANELS>);
            let mut scores =
                TensorCores::overlap(|| TensorCores::qk::<PANELS, STRIPS>(own, keys, WHOLE), || fetch(step + 1));
            TensorCores::wait::<0>(&mut scores);
            for strip in 0..STRIPS {
                if step >= (past + first_query) / KEYS + own_buffer + strip as u32 {
                    let apart = (past + own_query(strip)).wrapping_sub(step * KEYS) as i32;
                    mask_scores(&mut scores[strip], |ahead| ahead > apart);
                }
                softmax[strip].update(&mut scores[strip], &mut sums[strip]);
            }
            TensorCores::add_pv(&mut sums, &scores, values, WHOLE);
            sums.iter_mut().for_each(|sums| TensorCores::wait::<0>(sums));
        }
        for strip in 0..STRIPS {
            let (first, (factors, lse)) = (own_query(strip), softmax[strip].finish());
            store_strip(&out, first, &sums[strip], factors);
            store_by_row(&self.0.lse, head, first, lse);
        }
    }
}
