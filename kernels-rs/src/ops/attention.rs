use core::array::from_fn;
use core::f32::consts::LOG2_E;

use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::panel::{self, Panel, store_pair};
use crate::{Entry, Kernel};

/// Causal attention within consecutive windows of tokens, each group of query heads sharing one key and value head.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// tokens x (heads x head width), bf16.
    pub queries: Matrix,
    /// tokens x (key heads x head width), bf16.
    pub keys: Matrix,
    /// The shape of `keys`, bf16.
    pub values: Matrix,
    /// Output: the shape of `queries`, bf16.
    pub out: Matrix,
    /// Tokens in a window, which divides the number of tokens.
    pub window: u32,
    /// At most [`Self::MAX_HEAD_WIDTH`].
    pub head_width: u32,
    /// Multiplies each score; positive.
    pub scale: f32,
}

impl Attention {
    /// The widest head.
    pub const MAX_HEAD_WIDTH: u32 = 128;

    /// Query heads in all windows.
    #[inline(always)]
    pub fn heads_in_all_windows(&self) -> u64 {
        self.queries.rows / u64::from(self.window).max(1) * self.heads()
    }

    /// The queries, keys, values and output of one of [`Self::heads_in_all_windows`].
    #[inline(always)]
    pub fn head(&self, index: u64) -> [Matrix; 4] {
        let (window, width, heads) = (u64::from(self.window), u64::from(self.head_width), self.heads().max(1));
        let (top, head) = (index / heads * window, index % heads);
        let key_head = head / (self.queries.cols / self.keys.cols.max(1)).max(1);
        let part = |matrix: Matrix, head: u64| matrix.known(DType::Bf16).window(top, head * width, window, width);
        [part(self.queries, head), part(self.keys, key_head), part(self.values, key_head), part(self.out, head)]
    }

    #[inline(always)]
    fn heads(&self) -> u64 {
        self.queries.cols / u64::from(self.head_width).max(1)
    }
}

/// [`Attention`] by `mma.sync` with a running softmax, so that scores never leave registers, for heads up to
/// `64 PANELS` wide.
///
/// A block takes 128 queries of one head, and each of its warps `STRIPS` strips of 16, as many as its registers hold.
/// Keys and values pass by 64 at a time, through two stages of shared memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct FlashAttention<const PANELS: usize, const STRIPS: usize>(pub Attention);

const QUERIES: u32 = 2 * panel::SIDE;
const KEYS: u32 = panel::SIDE;

entry!(attention_64: FlashAttention<1, 2>, threads = 4 * WARP, resident = 2, shared = 6 * panel::BYTES,
    blocks = |this| this.0.heads_in_all_windows() * u64::from(this.0.window.div_ceil(QUERIES)));
entry!(attention_128: FlashAttention<2, 1>, threads = 8 * WARP, resident = 1, shared = 12 * panel::BYTES,
    blocks = |this| this.0.heads_in_all_windows() * u64::from(this.0.window.div_ceil(QUERIES)));

/// A warp's 16 x 64 tile, as `mma` holds it: a lane's `[j][2 r + c]` is row `lane / 4 + 8 r`, column
/// `8 j + 2 (lane mod 4) + c`.
type Tile = [[f32; 4]; 8];

impl<const PANELS: usize, const STRIPS: usize> Kernel for FlashAttention<PANELS, STRIPS>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        // A head's blocks are neighbours, to share its keys in L2, and its longest come first.
        let blocks_of_head = self.0.window.div_ceil(QUERIES).max(1);
        let [queries, keys, values, out] = self.0.head((block_index() / blocks_of_head).into());
        let first_query = (blocks_of_head - 1 - block_index() % blocks_of_head) * QUERIES;
        let own_row = uniform_warp() * 16 * STRIPS as u32;
        let own_query = first_query + own_row;
        let steps = self.0.window.min(first_query + QUERIES).div_ceil(KEYS);

        // Six runs of PANELS: two of queries, then keys and values for each stage.
        let run = |index: u32| Panel(shared_base()).skip(index * PANELS as u32);
        let fill = |run: Panel, head: &Matrix, first_token: u32| {
            for index in 0..PANELS as u32 {
                run.skip(index).fill(Self::THREADS, head, first_token.into(), (index * panel::SIDE).into());
            }
        };
        fill(run(0), &queries, first_query);
        fill(run(1), &queries, first_query + panel::SIDE);

        let mut softmax = [RunningSoftmax::new(self.0.scale * LOG2_E); STRIPS];
        let mut sums = [[[[0.0; 4]; 8]; PANELS]; STRIPS];
        // The loads run one step ahead of the products.
        for ahead in 0..steps + 1 {
            wait_copies::<0>();
            sync_block();
            if ahead < steps {
                fill(run(2 + ahead % 2 * 2), &keys, ahead * KEYS);
                fill(run(3 + ahead % 2 * 2), &values, ahead * KEYS);
            }
            commit_copies();
            let step = ahead.wrapping_sub(1);
            if ahead > 0 && step * KEYS <= own_query {
                let mut scores = Self::scores(run(own_row / panel::SIDE), own_row % panel::SIDE, run(2 + step % 2 * 2));
                for strip in 0..STRIPS {
                    if (step + 1) * KEYS > own_query {
                        hide_future(&mut scores[strip], own_query + 16 * strip as u32 - step * KEYS);
                    }
                    softmax[strip].absorb(&mut scores[strip], &mut sums[strip]);
                }
                Self::add_values(&mut sums, &scores, run(3 + step % 2 * 2));
            }
        }

        for (strip, half) in (0..2 * STRIPS).map(|index| (index / 2, index % 2)) {
            let row = u64::from(own_query + lane() / 4) + (16 * strip + 8 * half) as u64;
            let scale = 1.0 / across_row(softmax[strip].totals[half], |a, b| a + b);
            for j in 0..8 * PANELS {
                let pair = [0, 1].map(|c| sums[strip][j / 8][j % 8][2 * half + c] * scale);
                store_pair(&out, row, u64::from(lane() % 4 * 2) + 8 * j as u64, pair, false);
            }
        }
    }
}

impl<const PANELS: usize, const STRIPS: usize> FlashAttention<PANELS, STRIPS> {
    #[inline(always)]
    unsafe fn scores(queries: Panel, first_row: u32, keys: Panel) -> [Tile; STRIPS] {
        let mut scores = [[[0.0; 4]; 8]; STRIPS];
        for (panel, depth) in (0..4 * PANELS as u32).map(|slice| (slice / 4, slice % 4 * 16)) {
            let left: [_; STRIPS] =
                from_fn(|strip| queries.skip(panel).left::<false>(first_row + 16 * strip as u32, depth));
            for j in 0..4 {
                let right = keys.skip(panel).right::<false>(16 * j as u32, depth);
                for strip in 0..STRIPS {
                    mma(&mut scores[strip][2 * j], left[strip], right[0]);
                    mma(&mut scores[strip][2 * j + 1], left[strip], right[1]);
                }
            }
        }
        scores
    }

    #[inline(always)]
    unsafe fn add_values(sums: &mut [[Tile; PANELS]; STRIPS], weights: &[Tile; STRIPS], values: Panel) {
        for slice in 0..4 {
            // Two neighbouring results of one product are, once packed, the left operand of the next.
            let left: [_; STRIPS] = from_fn(|strip| {
                let ([a, b, c, d], [e, f, g, h]) = (weights[strip][2 * slice], weights[strip][2 * slice + 1]);
                [pack_bf16(a, b), pack_bf16(c, d), pack_bf16(e, f), pack_bf16(g, h)]
            });
            for j in 0..4 * PANELS {
                let right = values.skip(j as u32 / 4).right::<true>(j as u32 % 4 * 16, 16 * slice as u32);
                for strip in 0..STRIPS {
                    mma(&mut sums[strip][j / 4][j % 4 * 2], left[strip], right[0]);
                    mma(&mut sums[strip][j / 4][j % 4 * 2 + 1], left[strip], right[1]);
                }
            }
        }
    }
}

/// Hides each row's later keys; the tile's first row is the token of column `diagonal`.
#[inline(always)]
unsafe fn hide_future(scores: &mut Tile, diagonal: u32) {
    // The lane's own row and column move to this side, which leaves a constant on the other.
    let last_visible = (diagonal + lane() / 4) as i32 - (lane() % 4 * 2) as i32;
    for j in 0..8 {
        for index in 0..4 {
            if (8 * j + index % 2) as i32 - (index / 2 * 8) as i32 > last_visible {
                scores[j][index] = f32::NEG_INFINITY;
            }
        }
    }
}

/// Joins the values of the four lanes that share a row.
#[inline(always)]
unsafe fn across_row(value: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let value = join(value, shuffle_xor(value, 1));
    join(value, shuffle_xor(value, 2))
}

/// The softmax so far of a lane's two rows.
#[derive(Clone, Copy)]
struct RunningSoftmax {
    /// Turns a score into a power of two.
    scale: f32,
    /// The largest scaled score.
    tops: [f32; 2],
    /// This lane's part of the sum of weights.
    totals: [f32; 2],
}

impl RunningSoftmax {
    #[inline(always)]
    fn new(scale: f32) -> Self {
        Self { scale, tops: [f32::NEG_INFINITY; 2], totals: [0.0; 2] }
    }

    /// Turns scores into weights, and shrinks the earlier sums to the same scale.
    #[inline(always)]
    unsafe fn absorb<const PANELS: usize>(&mut self, scores: &mut Tile, sums: &mut [Tile; PANELS]) {
        for half in 0..2 {
            let own_top = (0..16).fold(f32::NEG_INFINITY, |top, i| top.max(scores[i / 2][2 * half + i % 2]));
            let top = self.tops[half].max(across_row(own_top, f32::max) * self.scale);
            let shrink = fast_exp2(self.tops[half] - top);
            self.tops[half] = top;
            self.totals[half] *= shrink;
            for i in 0..16 {
                let score = &mut scores[i / 2][2 * half + i % 2];
                *score = fast_exp2(fma(*score, self.scale, -top));
                self.totals[half] += *score;
            }
            for i in 0..16 * PANELS {
                sums[i / 16][i / 2 % 8][2 * half + i % 2] *= shrink;
            }
        }
    }
}
