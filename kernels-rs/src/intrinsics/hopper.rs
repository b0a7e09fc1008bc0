//! Instructions of sm_90a: clusters, transaction barriers, the tensor copy engine and warpgroup products.

use core::arch::asm;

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

/// Opens a batch of warpgroup products.
#[inline(always)]
pub unsafe fn wgmma_fence() {
    asm!("wgmma.fence.sync.aligned;", options(nostack));
}

#[inline(always)]
pub unsafe fn wgmma_commit() {
    asm!("wgmma.commit_group.sync.aligned;", options(nostack));
}

/// Waits for all but the newest `PENDING` batches.
#[inline(always)]
pub unsafe fn wgmma_wait<const PENDING: u32>() {
    asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack));
}

/// Keeps the compiler from moving uses of `sums` above a wait: it cannot know that they are written late.
#[inline(always)]
pub unsafe fn pin<const N: usize>(sums: &mut [f32; N]) {
    for sum in sums {
        asm!("/* {} */", inout(reg32) * sum, options(nostack));
    }
}

/// Starts a 64 x 16 by 16 x 256 product of two matrices in shared memory, given by their descriptors.
#[inline(always)]
pub unsafe fn wgmma_64x256<const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
    sums: &mut [f32; 128],
    a: u64,
    b: u64,
    accumulate: bool,
) {
    macro_rules! issue {
        ($($index:literal)*) => {
            asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0;",
                "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16",
                concat!("{{{0}", $(", {", $index, "}",)* "}}, {a}, {b}, p, 1, 1, {turn_a}, {turn_b}; }}"),
                inout(reg32) sums[0], $(inout(reg32) sums[$index],)*
                a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate),
                turn_a = const A_TRANSPOSED as u32, turn_b = const B_TRANSPOSED as u32, options(nostack)
            )
        };
    }
    issue!(
        1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39
        40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75
        76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95 96 97 98 99 100 101 102 103 104 105 106 107 108
        109 110 111 112 113 114 115 116 117 118 119 120 121 122 123 124 125 126 127
    );
}

/// [`pin`] for a tile.
#[inline(always)]
pub unsafe fn pin_tile(tile: &mut [[f32; 4]; 8]) {
    tile.iter_mut().for_each(|four| pin(four));
}

/// Likewise for an operand.
#[inline(always)]
pub unsafe fn pin_words([a, b, c, d]: &mut [u32; 4]) {
    asm!("/* {} {} {} {} */", inout(reg32) * a, inout(reg32) * b, inout(reg32) * c, inout(reg32) * d, options(nostack));
}

/// A 64 x 64 product into `$tile`, whose registers are `$use`d, with the rest of the instruction and its operands.
macro_rules! wgmma_64x64 {
    ($use:ident $tile:ident, $($rest:tt)*) => {
        wgmma_64x64!(@ $use $tile, [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31], $($rest)*)
    };
    (@ $use:ident $tile:ident, [$($index:literal)*], $text:literal, $($operands:tt)*) => {
        asm!(
            concat!("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {{{0}", $(", {", $index, "}",)* "}}, ", $text),
            $use(reg32) $tile[0][0], $($use(reg32) $tile[$index / 4][$index % 4],)* $($operands)*, options(nostack)
        )
    };
}

/// Starts a 64 x 16 by 16 x 64 product of two matrices in shared memory, both with their depth along the rows.
#[inline(always)]
pub unsafe fn wgmma_64x64(tile: &mut [[f32; 4]; 8], a: u64, b: u64, accumulate: bool) {
    if accumulate {
        wgmma_64x64!(inout tile, "{a}, {b}, 1, 1, 1, 0, 0;", a = in(reg64) a, b = in(reg64) b);
    } else {
        wgmma_64x64!(lateout tile, "{a}, {b}, 0, 1, 1, 0, 0;", a = in(reg64) a, b = in(reg64) b);
    }
}

/// Starts adding the same, with `a` as `mma` takes it and a depth-major `b`.
#[inline(always)]
pub unsafe fn wgmma_64x64_from_registers(tile: &mut [[f32; 4]; 8], [p, q, r, s]: [u32; 4], b: u64) {
    wgmma_64x64!(
        inout tile, "{{{p}, {q}, {r}, {s}}}, {b}, 1, 1, 1, 1;",
        p = in(reg32) p, q = in(reg32) q, r = in(reg32) r, s = in(reg32) s, b = in(reg64) b
    );
}
