//! Instructions of sm_90a: clusters, mbarriers, TMA and programmatic dependent launch.

use core::arch::asm;

pub use super::wgmma::*;

const TENSOR_MAP_BYTES: usize = 128;

/// The generic address of a kernel's argument struct in parameter space, where TMA reads its tensor maps.
#[derive(Clone, Copy)]
pub struct Params(pub u64);

impl Params {
    /// The tensor map that lies `OFFSET` bytes into the argument.
    #[inline(always)]
    pub fn tensor_map<const OFFSET: usize>(self) -> Tma {
        const { assert!(OFFSET.is_multiple_of(64), "a tensor map is aligned to 64 bytes") };
        Tma(self.0 + OFFSET as u64)
    }

    /// One of the tensor maps that the argument starts with.
    #[inline(always)]
    pub fn nth_tensor_map(self, index: usize) -> Tma {
        Tma(self.0 + (index * TENSOR_MAP_BYTES) as u64)
    }
}

/// The [`Params`] of the named entry, from within it.
///
/// The PTX build raises the alignment of an argument used so to 64, which Rust's kernel ABI cannot express.
macro_rules! params_of {
    ($kernel:ident) => {{
        let address: u64;
        core::arch::asm!(
            concat!("mov.u64 {0}, ", stringify!($kernel), "_param_0; cvta.param.u64 {0}, {0};"),
            out(reg64) address, options(pure, nomem, nostack)
        );
        $crate::intrinsics::hopper::Params(address)
    }};
}
pub(crate) use params_of;

/// Asks for clusters of so many blocks. The PTX build lifts this comment into the entry's header.
#[inline(always)]
pub fn cluster_size<const BLOCKS: u32>() {
    if BLOCKS > 1 {
        // SAFETY: a comment does nothing.
        unsafe { asm!("// entry: .reqnctapercluster {}", const BLOCKS, options(nomem, nostack)) };
    }
}

/// # Safety
///
/// Every thread of the cluster calls it.
#[inline(always)]
pub unsafe fn sync_cluster() {
    asm!("barrier.cluster.arrive;", "barrier.cluster.wait;", options(nostack));
}

/// [`sync_cluster`] that orders no accesses to memory, and so does not wait for this thread's stores.
///
/// # Safety
///
/// Every thread of the cluster calls it.
#[inline(always)]
pub unsafe fn meet_cluster() {
    asm!("barrier.cluster.arrive.relaxed;", "barrier.cluster.wait;", options(nostack));
}

/// Lets TMA and `wgmma` see this thread's stores to shared memory.
#[inline(always)]
pub fn fence_proxy_async() {
    // SAFETY: a fence only orders accesses.
    unsafe { asm!("fence.proxy.async.shared::cta;", options(nostack)) };
}

/// An `mbarrier` in shared memory.
#[derive(Clone, Copy)]
pub struct Mbarrier(pub u32);

impl Mbarrier {
    /// Sets the arrivals that end each phase. The cluster may use the barrier after its next `sync_cluster`.
    ///
    /// # Safety
    ///
    /// The barrier is at a valid shared address of 8 bytes, which no other thread uses yet.
    #[inline(always)]
    pub unsafe fn init(self, arrivals: u32) {
        asm!(
            "mbarrier.init.shared::cta.b64 [{}], {};", "fence.mbarrier_init.release.cluster;",
            in(reg32) self.0, in(reg32) arrivals, options(nostack)
        );
    }

    /// Arrives, and holds the phase open until `bytes` have been copied in.
    ///
    /// # Safety
    ///
    /// The barrier is initialized, its phase still awaits an arrival, and loads of exactly `bytes` will complete on it.
    #[inline(always)]
    pub unsafe fn arrive_expect_tx(self, bytes: u32) {
        asm!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
            in(reg32) self.0, in(reg32) bytes, options(nostack)
        );
    }

    /// # Safety
    ///
    /// The barrier is initialized, and its phase still awaits an arrival.
    #[inline(always)]
    pub unsafe fn arrive(self) {
        asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(reg32) self.0, options(nostack));
    }

    /// Arrives at the barrier of the same address in the cluster's block `rank`.
    ///
    /// # Safety
    ///
    /// That block has not exited, its barrier is initialized, and the barrier's phase still awaits an arrival.
    #[inline(always)]
    pub unsafe fn arrive_in(self, rank: u32) {
        asm!(
            "{{ .reg .b32 remote; mapa.shared::cluster.u32 remote, {}, {};",
            "mbarrier.arrive.shared::cluster.b64 _, [remote]; }}",
            in(reg32) self.0, in(reg32) rank, options(nostack)
        );
    }

    /// Waits for the end of the phase with this parity.
    ///
    /// # Safety
    ///
    /// The barrier is initialized, and the awaited phase is its current one or the one before.
    #[inline(always)]
    pub unsafe fn wait(self, parity: u32) {
        let mut done = 0u32;
        while done == 0 {
            asm!(
                "{{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {}; selp.b32 {}, 1, 0, p; }}",
                in(reg32) self.0, in(reg32) parity, out(reg32) done, options(nostack)
            );
        }
    }
}

/// Where a TMA box starts in its matrix, in elements. Loads give zeros for what lies outside, and stores leave it out.
#[derive(Clone, Copy)]
pub struct Corner {
    pub row: u32,
    pub col: u32,
}

/// A matrix as TMA sees it: the address of its tensor map.
#[derive(Clone, Copy)]
pub struct Tma(u64);

impl Tma {
    /// Starts fetching the tensor map, which the first load would otherwise wait for.
    ///
    /// # Safety
    ///
    /// It is the address of a tensor map.
    #[inline(always)]
    pub unsafe fn prefetch(self) {
        asm!("prefetch.tensormap [{}];", in(reg64) self.0, options(nostack));
    }

    /// Starts loading a box into shared memory. Its bytes count toward the barrier `full`.
    ///
    /// # Safety
    ///
    /// The tensor map describes a live matrix, and `full` is initialized. `destination` has room for a box, is aligned
    /// as its swizzle needs, and is not touched until the barrier's phase ends.
    #[inline(always)]
    pub unsafe fn load(self, destination: u32, corner: Corner, full: Mbarrier) {
        asm!(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}}}], [{}];",
            in(reg32) destination, in(reg64) self.0, in(reg32) corner.col, in(reg32) corner.row, in(reg32) full.0,
            options(nostack)
        );
    }

    /// [`Self::load`] of what is read only once: it leaves L2 to the rest, other kernels' code included.
    ///
    /// # Safety
    ///
    /// The contract of [`Self::load`] holds.
    #[inline(always)]
    pub unsafe fn stream(self, destination: u32, corner: Corner, full: Mbarrier) {
        asm!(
            "{{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;",
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint",
            "[{}], [{}, {{{}, {}}}], [{}], policy; }}",
            in(reg32) destination, in(reg64) self.0, in(reg32) corner.col, in(reg32) corner.row, in(reg32) full.0,
            options(nostack)
        );
    }

    /// Starts loading a box into the same place in each of the cluster's `BLOCKS` blocks.
    ///
    /// # Safety
    ///
    /// The contract of [`Self::load`] holds in each of those blocks.
    #[inline(always)]
    pub unsafe fn multicast<const BLOCKS: u32>(self, destination: u32, corner: Corner, full: Mbarrier) {
        asm!(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
            "[{}], [{}, {{{}, {}}}], [{}], {};",
            in(reg32) destination, in(reg64) self.0, in(reg32) corner.col, in(reg32) corner.row, in(reg32) full.0,
            in(reg16) (1u16 << BLOCKS) - 1, options(nostack)
        );
    }

    /// Starts storing a box from shared memory, or adding it to what the matrix holds.
    ///
    /// # Safety
    ///
    /// The tensor map describes a live matrix. `source` holds a box whose writers have passed [`fence_proxy_async`] and
    /// a barrier, and it stays as it is until [`tma_store_wait_read`].
    #[inline(always)]
    pub unsafe fn store(self, corner: Corner, source: u32, add: bool) {
        macro_rules! store {
            ($instruction:literal) => {
                asm!(
                    concat!($instruction, ".bulk_group [{}, {{{}, {}}}], [{}];"), "cp.async.bulk.commit_group;",
                    in(reg64) self.0, in(reg32) corner.col, in(reg32) corner.row, in(reg32) source, options(nostack)
                )
            };
        }
        if add {
            store!("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add")
        } else {
            store!("cp.async.bulk.tensor.2d.global.shared::cta")
        }
    }
}

/// Starts loading consecutive bytes into shared memory. They count toward the barrier `full`.
///
/// # Safety
///
/// Both addresses and the count are multiples of 16, the source is live, and `full` is initialized. The destination is not
/// touched until the barrier's phase ends.
#[inline(always)]
pub unsafe fn load_bulk(destination: u32, source: u64, bytes: u32, full: Mbarrier) {
    asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
        in(reg32) destination, in(reg64) source, in(reg32) bytes, in(reg32) full.0, options(nostack)
    );
}

/// Waits until all but this thread's newest `PENDING` TMA stores have read their shared memory.
#[inline(always)]
pub fn tma_store_wait_read<const PENDING: u32>() {
    // SAFETY: it only waits for stores that have started already.
    unsafe { asm!("cp.async.bulk.wait_group.read {};", const PENDING, options(nostack)) };
}

/// Stores four 8 x 8 matrices of 16-bit values; lane `8i + r` names row `r` of matrix `i`.
///
/// # Safety
///
/// The whole warp calls it, each lane with a valid shared address of 16 bytes.
#[inline(always)]
pub unsafe fn stmatrix(row_address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack)
    );
}

/// # Safety
///
/// `address` is a valid shared address of 8 bytes.
#[inline(always)]
pub unsafe fn store_shared_pair(address: u32, a: f32, b: f32) {
    asm!("st.shared.v2.f32 [{}], {{{}, {}}};", in(reg32) address, in(reg32) a, in(reg32) b, options(nostack));
}

/// Like [`stmatrix`], with each of the four transposed.
///
/// # Safety
///
/// The whole warp calls it, each lane with a valid shared address of 16 bytes.
#[inline(always)]
pub unsafe fn stmatrix_transposed(row_address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack)
    );
}

/// Waits at one of the block's numbered barriers, which so many threads pass. Number 0 is `sync_block`'s.
///
/// # Safety
///
/// Whole warps call it, `number` is below 16, and exactly `THREADS` threads wait or arrive there.
#[inline(always)]
pub unsafe fn sync_named<const THREADS: u32>(number: u32) {
    asm!("bar.sync {}, {};", in(reg32) number, const THREADS, options(nostack));
}

/// Arrives at one of the block's numbered barriers without waiting.
///
/// # Safety
///
/// Whole warps call it, `number` is below 16, and exactly `THREADS` threads wait or arrive there.
#[inline(always)]
pub unsafe fn arrive_named<const THREADS: u32>(number: u32) {
    asm!("bar.arrive {}, {};", in(reg32) number, const THREADS, options(nostack));
}

/// Lowers each of a warpgroup's threads to so many registers, for another to take.
///
/// # Safety
///
/// The whole warpgroup calls it, with a multiple of 8 from 24 up to the registers that it has.
#[inline(always)]
pub unsafe fn setmaxnreg_dec<const LEFT: u32>() {
    asm!("setmaxnreg.dec.sync.aligned.u32 {};", const LEFT, options(nostack));
}

/// Raises each of a warpgroup's threads to so many registers, once another has given them up.
///
/// # Safety
///
/// The whole warpgroup calls it, with a multiple of 8 up to 256, and the block's registers suffice for all its
/// warpgroups.
#[inline(always)]
pub unsafe fn setmaxnreg_inc<const TOTAL: u32>() {
    asm!("setmaxnreg.inc.sync.aligned.u32 {};", const TOTAL, options(nostack));
}

/// Lets the next kernel start, if it was launched to overlap this one.
///
/// # Safety
///
/// A kernel that overlaps this one calls `wait_for_prior_grid` before it uses memory that this one does.
#[inline(always)]
pub unsafe fn launch_dependent_grids() {
    asm!("griddepcontrol.launch_dependents;", options(nostack));
}

/// Rounds two numbers to the nearest finite ones of e4m3, in the low bytes of the result.
#[inline(always)]
pub fn pack_e4m3(low: f32, high: f32) -> u32 {
    let pair: u16;
    // SAFETY: the instruction touches only its own registers.
    unsafe {
        asm!(
            "cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};",
            out(reg16) pair, in(reg32) high, in(reg32) low, options(pure, nomem, nostack)
        )
    };
    pair.into()
}
