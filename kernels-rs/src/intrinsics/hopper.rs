//! Instructions of sm_90a: clusters, transaction barriers, the tensor copy engine and dependent launches.

use core::arch::asm;

pub use super::wgmma::*;

/// The generic address of a kernel's argument struct, in place, as the copy engine needs its tensor maps.
///
/// The PTX build raises the alignment of an argument used so to 64, which Rust's kernel ABI cannot express.
macro_rules! argument_address {
    ($kernel:ident) => {{
        let address: u64;
        core::arch::asm!(
            concat!("mov.u64 {0}, ", stringify!($kernel), "_param_0; cvta.param.u64 {0}, {0};"),
            out(reg64) address, options(pure, nomem, nostack)
        );
        address
    }};
}
pub(crate) use argument_address;

/// Like `launch_bounds`, a directive for the entry's header.
#[inline(always)]
pub unsafe fn cluster_size<const BLOCKS: u32>() {
    asm!("// entry: .reqnctapercluster {}", const BLOCKS, options(nomem, nostack));
}

#[inline(always)]
pub unsafe fn sync_cluster() {
    asm!("barrier.cluster.arrive;", "barrier.cluster.wait;", options(nostack));
}

/// Lets the copy engine and the tensor cores see this thread's stores to shared memory.
#[inline(always)]
pub unsafe fn fence_async() {
    asm!("fence.proxy.async.shared::cta;", options(nostack));
}

/// An `mbarrier` in shared memory.
#[derive(Clone, Copy)]
pub struct Barrier(pub u32);

impl Barrier {
    /// Usable by the cluster after the next `sync_cluster`.
    #[inline(always)]
    pub unsafe fn init(self, arrivals: u32) {
        asm!(
            "mbarrier.init.shared::cta.b64 [{}], {};", "fence.mbarrier_init.release.cluster;",
            in(reg32) self.0, in(reg32) arrivals, options(nostack)
        );
    }

    /// Arrives, and holds the phase open until `bytes` have been copied in.
    #[inline(always)]
    pub unsafe fn arrive_expecting(self, bytes: u32) {
        asm!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
            in(reg32) self.0, in(reg32) bytes, options(nostack)
        );
    }

    #[inline(always)]
    pub unsafe fn arrive(self) {
        asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(reg32) self.0, options(nostack));
    }

    /// Arrives at this barrier's twin in the cluster's block `rank`.
    #[inline(always)]
    pub unsafe fn arrive_in(self, rank: u32) {
        asm!(
            "{{ .reg .b32 twin; mapa.shared::cluster.u32 twin, {}, {};",
            "mbarrier.arrive.shared::cluster.b64 _, [twin]; }}",
            in(reg32) self.0, in(reg32) rank, options(nostack)
        );
    }

    /// Waits for the end of the phase with this parity.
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

/// Copies the box at (column, row) of a tensor map into shared memory.
#[inline(always)]
pub unsafe fn load_box(destination: u32, map: u64, (col, row): (u32, u32), landed: Barrier) {
    asm!(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}}}], [{}];",
        in(reg32) destination, in(reg64) map, in(reg32) col, in(reg32) row, in(reg32) landed.0, options(nostack)
    );
}

/// Like [`load_box`], into both blocks of a pair.
#[inline(always)]
pub unsafe fn load_box_for_pair(destination: u32, map: u64, (col, row): (u32, u32), landed: Barrier) {
    asm!(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
        "[{}], [{}, {{{}, {}}}], [{}], {};",
        in(reg32) destination, in(reg64) map, in(reg32) col, in(reg32) row, in(reg32) landed.0, in(reg16) 0b11u16,
        options(nostack)
    );
}

/// Starts storing a box from shared memory, or adding it to what is there.
#[inline(always)]
pub unsafe fn store_box(map: u64, (col, row): (u32, u32), source: u32, add: bool) {
    macro_rules! store {
        ($instruction:literal) => {
            asm!(
                concat!($instruction, ".bulk_group [{}, {{{}, {}}}], [{}];"), "cp.async.bulk.commit_group;",
                in(reg64) map, in(reg32) col, in(reg32) row, in(reg32) source, options(nostack)
            )
        };
    }
    if add {
        store!("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add")
    } else {
        store!("cp.async.bulk.tensor.2d.global.shared::cta")
    }
}

/// Waits until all but this thread's newest `PENDING` boxes have left shared memory.
#[inline(always)]
pub unsafe fn wait_boxes_read<const PENDING: u32>() {
    asm!("cp.async.bulk.wait_group.read {};", const PENDING, options(nostack));
}

/// The inverse of `load_matrices`.
#[inline(always)]
pub unsafe fn store_matrices(row_address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack)
    );
}

#[inline(always)]
pub unsafe fn store_shared_pair(address: u32, a: f32, b: f32) {
    asm!("st.shared.v2.f32 [{}], {{{}, {}}};", in(reg32) address, in(reg32) a, in(reg32) b, options(nostack));
}

/// Like [`store_matrices`], with each of the four transposed.
#[inline(always)]
pub unsafe fn store_transposed(row_address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack)
    );
}

#[inline(always)]
pub unsafe fn load_shared_16(address: u32) -> u32 {
    let value;
    asm!("ld.shared.u16 {}, [{}];", out(reg32) value, in(reg32) address, options(nostack));
    value
}

/// Waits at one of the block's numbered barriers, which so many threads pass. Number 0 is `sync_block`'s.
#[inline(always)]
pub unsafe fn sync_named<const THREADS: u32>(number: u32) {
    asm!("bar.sync {}, {};", in(reg32) number, const THREADS, options(nostack));
}

/// Counts there without waiting.
#[inline(always)]
pub unsafe fn arrive_named<const THREADS: u32>(number: u32) {
    asm!("bar.arrive {}, {};", in(reg32) number, const THREADS, options(nostack));
}

/// Lowers each of a warpgroup's threads to so many registers, for another to take.
#[inline(always)]
pub unsafe fn give_registers<const LEFT: u32>() {
    asm!("setmaxnreg.dec.sync.aligned.u32 {};", const LEFT, options(nostack));
}

#[inline(always)]
pub unsafe fn take_registers<const TOTAL: u32>() {
    asm!("setmaxnreg.inc.sync.aligned.u32 {};", const TOTAL, options(nostack));
}

/// Lets the next kernel start, if it was launched to overlap this one.
#[inline(always)]
pub unsafe fn admit_next_kernel() {
    asm!("griddepcontrol.launch_dependents;", options(nostack));
}

/// Waits until the kernel before this one has finished, and its stores can be seen.
#[inline(always)]
pub unsafe fn await_last_kernel() {
    asm!("griddepcontrol.wait;", options(nostack));
}

/// Starts bringing whole 16-byte pieces into L2, to be read once.
#[inline(always)]
pub unsafe fn prefetch(address: u64, bytes: u32) {
    asm!(
        "{{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;",
        "cp.async.bulk.prefetch.L2.global.L2::cache_hint [{}], {}, policy; }}",
        in(reg64) address, in(reg32) bytes, options(nostack)
    );
}

/// Starts bringing one line there.
#[inline(always)]
pub unsafe fn prefetch_line(address: u64) {
    asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack));
}
