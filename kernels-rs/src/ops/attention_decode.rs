use crate::flash::*;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::tile_product::{ByWarp, TileProduct, WHOLE};
use crate::{Entry, Kernel, panel};

/// [`Attention`](super::Attention) for one new token of each sequence, over a cache of keys and values.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionDecode {
    /// sequences x (heads x head width), bf16.
    pub queries: Matrix,
    /// (sequences x capacity) x (key heads x head width), bf16.
    pub keys: Matrix,
    /// The shape of `keys`, bf16.
    pub values: Matrix,
    /// Output: the shape of `queries`, bf16.
    pub out: Matrix,
    /// Rows of the cache for each sequence.
    pub capacity: u32,
    /// Those of them that are filled, at least 1.
    pub length: u32,
    /// At most [`Attention::MAX_HEAD_WIDTH`](super::Attention::MAX_HEAD_WIDTH).
    pub head_width: u32,
    /// Multiplies each score; positive.
    pub scale: f32,
}

impl AttentionDecode {
    /// Queries that share keys are computed together, up to so many.
    pub const GROUP: u64 = 16;

    /// Groups of queries in all sequences.
    #[inline(always)]
    pub fn groups(&self) -> u64 {
        self.queries.rows * self.key_heads() * self.sharing().div_ceil(Self::GROUP)
    }

    /// The queries, keys, values and outputs of one of [`Self::groups`], with a row for each query.
    #[inline(always)]
    pub fn group(&self, index: u64) -> [Matrix; 4] {
        let (width, sharing, key_heads) = (u64::from(self.head_width), self.sharing(), self.key_heads().max(1));
        let parts = sharing.div_ceil(Self::GROUP).max(1);
        let (sequence, key_head, first) =
            (index / parts / key_heads, index / parts % key_heads, index % parts * Self::GROUP);
        let own = |matrix: Matrix| {
            let heads = matrix.known(DType::Bf16).window(sequence, (key_head * sharing + first) * width, 0, width);
            Matrix { rows: (sharing - first).min(Self::GROUP), stride: width, ..heads }
        };
        let cached = |matrix: Matrix| {
            matrix.known(DType::Bf16).window(
                sequence * u64::from(self.capacity),
                key_head * width,
                self.length.into(),
                width,
            )
        };
        [own(self.queries), cached(self.keys), cached(self.values), own(self.out)]
    }

    #[inline(always)]
    fn key_heads(&self) -> u64 {
        self.keys.cols / u64::from(self.head_width).max(1)
    }

    #[inline(always)]
    fn sharing(&self) -> u64 {
        self.queries.cols / self.keys.cols.max(1)
    }
}

/// [`AttentionDecode`] with one warp for a group, whose queries are the rows of one strip. Memory bounds it, so the
/// strip's idle rows cost nothing, and the cache is read once.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct FlashDecode<const PANELS: usize>(pub AttentionDecode);

entry!(attention_decode_64: FlashDecode<1>, threads = WARP, resident = 4, shared = 5 * panel::BYTES,
    blocks = |this| this.0.groups());
entry!(attention_decode_128: FlashDecode<2>, threads = WARP, resident = 2, shared = 10 * panel::BYTES,
    blocks = |this| this.0.groups());

impl<const PANELS: usize> Kernel for FlashDecode<PANELS>
where
    Self: Entry,
{
    #[inline(always)]
    unsafe fn run(&self) {
        let [queries, keys, values, out] = self.0.group(block_index().into());
        let steps = self.0.length.div_ceil(panel::SIDE);
        fill::<PANELS>(WARP, 4, &queries, 0);
        let (mut softmax, mut sums) = (RunningSoftmax::new(self.0.scale), [[[[0.0; 4]; 8]; PANELS]]);
        for ahead in 0..steps + 1 {
            // With a single warp, both stages may be on their way at once.
            sync_warp();
            if ahead < steps {
                fill::<PANELS>(WARP, ahead % 2 * 2, &keys, ahead * panel::SIDE);
                fill::<PANELS>(WARP, ahead % 2 * 2 + 1, &values, ahead * panel::SIDE);
            }
            commit_copies();
            wait_copies::<1>();
            sync_warp();
            if ahead > 0 {
                let stage = 2 - ahead % 2 * 2;
                let mut scores = ByWarp::scores::<PANELS, 1>(run::<PANELS>(4), run::<PANELS>(stage), WHOLE);
                hide_columns_from(&mut scores[0], self.0.length - (ahead - 1) * panel::SIDE);
                softmax.absorb(&mut scores[0], &mut sums[0]);
                ByWarp::add_values(&mut sums, &scores, run::<PANELS>(stage + 1), WHOLE);
            }
        }
        store_strip(&out, 0, &sums[0], softmax.finish().0);
    }
}

#[inline(always)]
unsafe fn hide_columns_from(scores: &mut Tile, first: u32) {
    for index in 0..32 {
        if lane() % 4 * 2 + (index / 4 * 8 + index % 2) as u32 >= first {
            scores[index / 4][index % 4] = f32::NEG_INFINITY;
        }
    }
}
