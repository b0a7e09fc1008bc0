use crate::flash::*;
use crate::intrinsics::*;
use crate::matrix::{DType, Matrix};
use crate::tile_gemm::{MmaSync, TileGemm, WHOLE};
use crate::{Entry, Kernel, panel};

/// [`Attention`](super::Attention) for one new token of each sequence, over a paged KV cache.
///
/// A position, a place in the page table or a page that is out of range stands for the last one.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AttentionDecode {
    /// sequences x (heads x head_dim), bf16.
    pub queries: Matrix,
    /// (pages x [`Self::PAGE`]) x (KV heads x head_dim), bf16.
    pub keys: Matrix,
    /// The shape of `keys`, bf16.
    pub values: Matrix,
    /// sequences x 1, u32: the place of each one's new token, which is in the KV cache already.
    pub positions: Matrix,
    /// sequences x 1, u32: the row of `page_table` that has each one's first page.
    pub first_pages: Matrix,
    /// One column of u32: the pages of one sequence after another.
    pub page_table: Matrix,
    /// Output: the shape of `queries`, bf16.
    pub out: Matrix,
    /// The most tokens in a sequence.
    pub capacity: u32,
    /// At most [`Self::MAX_HEAD_DIM`].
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

/// The queries that share a KV head of one sequence, and what they attend to.
#[derive(Clone, Copy)]
pub struct QueryGroup {
    /// A row for each query.
    pub queries: Matrix,
    /// The KV head's keys in all pages.
    pub keys: Matrix,
    /// The same for its values.
    pub values: Matrix,
    /// A row for each query.
    pub out: Matrix,
    /// The position of the first token that they see.
    pub start: u32,
    /// The position after the last such token.
    pub end: u32,
    /// The page table, from the sequence's first page on.
    pages: Matrix,
}

impl QueryGroup {
    /// The row of `keys` and `values` that holds a position.
    ///
    /// # Safety
    ///
    /// The page table is live.
    #[inline(always)]
    pub unsafe fn slot(&self, position: u32) -> u32 {
        const PAGE: u32 = AttentionDecode::PAGE;
        let page = self.pages.bits((position / PAGE).min(self.pages.rows as u32 - 1).into(), 0);
        page.min(self.keys.rows as u32 / PAGE - 1) * PAGE + position % PAGE
    }

    /// The keys and the values from a position to the end of its page, or to `end` if that is sooner.
    ///
    /// # Safety
    ///
    /// The page table is live, and the position is at most `end`.
    #[inline(always)]
    pub unsafe fn rest_of_page(&self, position: u32) -> [Matrix; 2] {
        let count = (AttentionDecode::PAGE - position % AttentionDecode::PAGE).min(self.end - position);
        let top = self.slot(position);
        [self.keys, self.values].map(|all| all.window(top.into(), 0, count.into(), all.cols))
    }
}

impl AttentionDecode {
    /// The tokens in a page of the KV cache, which is one tile of the attention kernels.
    pub const PAGE: u32 = panel::SIDE;
    /// The queries of a GQA group, which share a KV head, are computed together, up to so many.
    pub const GROUP: u64 = 16;

    /// The widest head, which is a row of the cache of latent attention.
    pub const MAX_HEAD_DIM: u32 = 576;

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

    /// One of [`Self::groups`].
    ///
    /// # Safety
    ///
    /// `positions` and `first_pages` are live, and `index` is below [`Self::groups`].
    #[inline(always)]
    pub unsafe fn group(&self, index: u64) -> QueryGroup {
        let (width, gqa_ratio, kv_heads) = (u64::from(self.head_dim), self.gqa_ratio(), self.kv_heads().max(1));
        let parts = gqa_ratio.div_ceil(Self::GROUP).max(1);
        let (sequence, kv_head, first) =
            (index / parts / kv_heads, index / parts % kv_heads, index % parts * Self::GROUP);
        let own = |matrix: Matrix| {
            let heads = matrix.known(DType::Bf16).window(sequence, (kv_head * gqa_ratio + first) * width, 0, width);
            Matrix { rows: (gqa_ratio - first).min(Self::GROUP), stride: width, ..heads }
        };
        let end = self.positions.known(DType::U32).bits(sequence, 0).min(self.capacity - 1) + 1;
        let table = self.page_table.known(DType::U32);
        let first_page = u64::from(self.first_pages.known(DType::U32).bits(sequence, 0)).min(table.rows - 1);
        let cached = |matrix: Matrix| matrix.known(DType::Bf16).window(0, kv_head * width, matrix.rows, width);
        QueryGroup {
            queries: own(self.queries),
            keys: cached(self.keys),
            values: cached(self.values),
            out: own(self.out),
            start: end.saturating_sub(self.sliding_window),
            end,
            pages: table.window(first_page, 0, table.rows - first_page, 1),
        }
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
        let group = self.0.group(block_index().into());
        // A step takes what the queries see of one page.
        let first_page = group.start / panel::SIDE;
        let steps = group.end.div_ceil(panel::SIDE) - first_page;
        fill_buffer::<PANELS>(WARP, 4, &group.queries, 0);
        let mut seen = [0; 2];
        let (mut softmax, mut sums) = (OnlineSoftmax::new(self.0.scale), [[[[0.0; 4]; 8]; PANELS]]);
        for ahead in 0..steps + 1 {
            // With a single warp, both stages may be on their way at once.
            sync_warp();
            if ahead < steps {
                let [keys, values] = group.rest_of_page(((first_page + ahead) * panel::SIDE).max(group.start));
                fill_buffer::<PANELS>(WARP, ahead % 2 * 2, &keys, 0);
                fill_buffer::<PANELS>(WARP, ahead % 2 * 2 + 1, &values, 0);
                seen[1] = keys.rows as u32;
            }
            cp_async_commit();
            cp_async_wait::<1>();
            sync_warp();
            if ahead > 0 {
                let stage = 2 - ahead % 2 * 2;
                let mut scores = MmaSync::qk::<PANELS, 1>(buffer::<PANELS>(4), buffer::<PANELS>(stage), WHOLE);
                mask_columns_from(&mut scores[0], seen[0]);
                softmax.update(&mut scores[0], &mut sums[0]);
                MmaSync::add_pv(&mut sums, &scores, buffer::<PANELS>(stage + 1), WHOLE);
            }
            seen[0] = seen[1];
        }
        store_strip(&group.out, 0, &sums[0], softmax.finish().0);
    }
}
