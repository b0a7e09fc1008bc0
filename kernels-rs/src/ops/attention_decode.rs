use crate::flash::*;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::tile_gemm::{MmaSync, TileGemm, WHOLE};
use crate::{Entry, Kernel, panel};

/// [`Attention`](super::Attention) for one new token of each sequence, over a KV cache.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionDecode {
    /// sequences x (heads x head_dim), bf16.
    pub queries: Matrix,
    /// (sequences x capacity) x (KV heads x head_dim), bf16.
    pub keys: Matrix,
    /// The shape of `keys`, bf16.
    pub values: Matrix,
    /// sequences x 1, u32: the place of each one's new token, which is in the KV cache already.
    pub positions: Matrix,
    /// Output: the shape of `queries`, bf16.
    pub out: Matrix,
    /// Rows of the KV cache for each sequence.
    pub capacity: u32,
    /// At most [`Attention::MAX_HEAD_DIM`](super::Attention::MAX_HEAD_DIM).
    pub head_dim: u32,
    /// Multiplies each score; positive.
    pub scale: f32,
    /// The most tokens that a query sees, itself included; positive.
    pub sliding_window: u32,
    /// The soft cap. Unless it is 0, a scaled score `s` becomes `cap * tanh(s / cap)`.
    pub cap: f32,
    /// Asks for the kernel that is quickest for a few sequences. The caller chooses, so that a sequence's bits never
    /// depend on the size of its batch.
    pub small_batch: bool,
}

impl AttentionDecode {
    /// The queries of a GQA group, which share a KV head, are computed together, up to so many.
    pub const GROUP: u64 = 16;

    /// Groups of queries in all sequences.
    #[inline(always)]
    pub fn groups(&self) -> u64 {
        self.queries.rows * self.kv_heads() * self.gqa_ratio().div_ceil(Self::GROUP)
    }

    /// Whether [`FlashDecode`], which has one warp for each group, suits this operation.
    #[inline(always)]
    pub fn has_warp_per_group(&self) -> bool {
        !self.small_batch && self.head_dim <= 128 && self.cap == 0.0
    }

    /// The queries of one of [`Self::groups`], a row each, the keys and values that they see, and their outputs.
    ///
    /// # Safety
    ///
    /// `positions` is live, and `index` is below [`Self::groups`].
    #[inline(always)]
    pub unsafe fn group(&self, index: u64) -> [Matrix; 4] {
        let (width, gqa_ratio, kv_heads) = (u64::from(self.head_dim), self.gqa_ratio(), self.kv_heads().max(1));
        let parts = gqa_ratio.div_ceil(Self::GROUP).max(1);
        let (sequence, kv_head, first) =
            (index / parts / kv_heads, index / parts % kv_heads, index % parts * Self::GROUP);
        let own = |matrix: Matrix| {
            let heads = matrix.known(DType::Bf16).window(sequence, (kv_head * gqa_ratio + first) * width, 0, width);
            Matrix { rows: (gqa_ratio - first).min(Self::GROUP), stride: width, ..heads }
        };
        let end = self.positions.known(DType::U32).bits(sequence, 0).min(self.capacity - 1) + 1;
        let (top, seen) = (
            sequence * u64::from(self.capacity) + u64::from(end.saturating_sub(self.sliding_window)),
            end.min(self.sliding_window),
        );
        let cached = |matrix: Matrix| matrix.known(DType::Bf16).window(top, kv_head * width, seen.into(), width);
        [own(self.queries), cached(self.keys), cached(self.values), own(self.out)]
    }

    #[inline(always)]
    fn kv_heads(&self) -> u64 {
        self.keys.cols / u64::from(self.head_dim).max(1)
    }

    #[inline(always)]
    pub(super) fn gqa_ratio(&self) -> u64 {
        self.queries.cols / self.keys.cols.max(1)
    }
}

/// [`AttentionDecode`] with one warp for a group, whose queries are the rows of one strip. Memory bounds it, so the
/// strip's idle rows cost nothing, and the KV cache is read once.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct FlashDecode<const PANELS: usize>(pub AttentionDecode);

const _: () = assert!(AttentionDecode::GROUP <= 16, "a group's queries fit in one strip");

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
        let steps = (keys.rows as u32).div_ceil(panel::SIDE);
        fill_buffer::<PANELS>(WARP, 4, &queries, 0);
        let (mut softmax, mut sums) = (OnlineSoftmax::new(self.0.scale), [[[[0.0; 4]; 8]; PANELS]]);
        for ahead in 0..steps + 1 {
            // With a single warp, both stages may be on their way at once.
            sync_warp();
            if ahead < steps {
                fill_buffer::<PANELS>(WARP, ahead % 2 * 2, &keys, ahead * panel::SIDE);
                fill_buffer::<PANELS>(WARP, ahead % 2 * 2 + 1, &values, ahead * panel::SIDE);
            }
            cp_async_commit();
            cp_async_wait::<1>();
            sync_warp();
            if ahead > 0 {
                let stage = 2 - ahead % 2 * 2;
                let mut scores = MmaSync::qk::<PANELS, 1>(buffer::<PANELS>(4), buffer::<PANELS>(stage), WHOLE);
                mask_columns_from(&mut scores[0], keys.rows as u32 - (ahead - 1) * panel::SIDE);
                softmax.update(&mut scores[0], &mut sums[0]);
                MmaSync::add_pv(&mut sums, &scores, buffer::<PANELS>(stage + 1), WHOLE);
            }
        }
        store_strip(&out, 0, &sums[0], softmax.finish().0);
    }
}

#[inline(always)]
fn mask_columns_from(scores: &mut Tile, first: u32) {
    for index in 0..32 {
        if lane() % 4 * 2 + (index / 4 * 8 + index % 2) as u32 >= first {
            scores[index / 4][index % 4] = f32::NEG_INFINITY;
        }
    }
}
