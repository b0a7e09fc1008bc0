//! Hopper's `wgmma`: asynchronous matrix instructions that a warpgroup issues together.

use core::arch::asm;

/// Opens a batch of `wgmma`s, after the last ordinary write to their registers.
///
/// # Safety
///
/// The whole warpgroup calls it.
#[inline(always)]
pub unsafe fn wgmma_fence() {
    asm!("wgmma.fence.sync.aligned;", options(nostack));
}

/// Closes a batch of `wgmma`s.
///
/// # Safety
///
/// The whole warpgroup calls it.
#[inline(always)]
pub unsafe fn wgmma_commit() {
    asm!("wgmma.commit_group.sync.aligned;", options(nostack));
}

/// Waits for all but the newest `PENDING` batches.
///
/// # Safety
///
/// The whole warpgroup calls it.
#[inline(always)]
pub unsafe fn wgmma_wait<const PENDING: u32>() {
    asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack));
}

/// Keeps the compiler from moving uses of `sums` above a wait: it cannot know that they are written late.
#[inline(always)]
pub fn pin<const N: usize>(sums: &mut [f32; N]) {
    for sum in sums {
        // SAFETY: a comment does nothing.
        unsafe { asm!("/* {} */", inout(reg32) * sum, options(nostack)) };
    }
}

/// One `wgmma` with so many accumulators. It takes their operand kind, a macro that names each, the type of A and B
/// unless it is bf16, the text before and after their list, and the other operands.
macro_rules! wgmma {
    (8 $($rest:tt)*) => {
        wgmma!([1 2 3 4 5 6 7] $($rest)*)
    };
    (16 $($rest:tt)*) => {
        wgmma!([1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] $($rest)*)
    };
    (32 $($rest:tt)*) => {
        wgmma!([1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31] $($rest)*)
    };
    (48 $($rest:tt)*) => {
        wgmma!([
            1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38
            39 40 41 42 43 44 45 46 47
        ] $($rest)*)
    };
    (64 $($rest:tt)*) => {
        wgmma!([
            1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38
            39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
        ] $($rest)*)
    };
    (96 $($rest:tt)*) => {
        wgmma!([
            1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38
            39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73
            74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95
        ] $($rest)*)
    };
    (128 $($rest:tt)*) => {
        wgmma!([
            1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38
            39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73
            74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95 96 97 98 99 100 101 102 103 104 105
            106 107 108 109 110 111 112 113 114 115 116 117 118 119 120 121 122 123 124 125 126 127
        ] $($rest)*)
    };
    ([$($index:literal)*] $use:ident $sum:ident, $($rest:tt)*) => {
        wgmma!([$($index)*] $use $sum of "bf16", $($rest)*)
    };
    ([$($index:literal)*] $use:ident $sum:ident of $type:literal, $before:literal, $after:literal, $($operands:tt)*) => {
        asm!(
            concat!($before, ".f32.", $type, ".", $type, " {{{0}", $(", {", $index, "}",)* "}}, ", $after),
            $use(reg32) $sum!(0), $($use(reg32) $sum!($index),)* $($operands)*, options(nostack)
        )
    };
}

/// Starts an m64nNk16 `wgmma` of two matrices in shared memory, given by their descriptors. N is 128, 192 or 256, and
/// the first N / 2 of `sums` are its accumulators.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with descriptors of filled panels. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch.
#[inline(always)]
pub unsafe fn wgmma_wide<const N: u32, const A_MN_MAJOR: bool, const B_MN_MAJOR: bool>(
    sums: &mut [f32; 128],
    a: u64,
    b: u64,
    accumulate: bool,
) {
    macro_rules! sum(($index:literal) => { sums[$index] });
    macro_rules! with(($count:tt) => {
        wgmma!(
            $count inout sum, "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; wgmma.mma_async.sync.aligned.m64n{n}k16",
            "{a}, {b}, p, 1, 1, {trans_a}, {trans_b}; }}",
            a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate), n = const N,
            trans_a = const A_MN_MAJOR as u32, trans_b = const B_MN_MAJOR as u32
        )
    });
    match N {
        128 => with!(64),
        192 => with!(96),
        _ => with!(128),
    }
}

/// Starts an m64n256k32 `wgmma.sp` of K-major operands. `a` is packed 2:4, with indices as `mma_sparse` takes them.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with descriptors of filled panels. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch. The two indices of each group of four
/// rise.
#[inline(always)]
pub unsafe fn wgmma_sparse_64x256<const PAIR: u32>(
    sums: &mut [f32; 128],
    a: u64,
    b: u64,
    indices: u32,
    accumulate: bool,
) {
    macro_rules! sum(($index:literal) => { sums[$index] });
    wgmma!(
        128 inout sum, "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; wgmma.mma_async.sp.sync.aligned.m64n256k32",
        "{a}, {b}, {indices}, {pair}, p, 1, 1, 0, 0; }}",
        a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate),
        indices = in(reg32) indices, pair = const PAIR
    );
}

/// Starts an m64n256k32 `wgmma` of K-major operands of e4m3.
///
/// # Safety
///
/// The contract of [`wgmma_wide`] holds.
#[inline(always)]
pub unsafe fn wgmma_fp8_64x256(sums: &mut [f32; 128], a: u64, b: u64, accumulate: bool) {
    macro_rules! sum(($index:literal) => { sums[$index] });
    wgmma!(
        128 inout sum of "e4m3", "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; wgmma.mma_async.sync.aligned.m64n256k32",
        "{a}, {b}, p, 1, 1; }}", a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate)
    );
}

/// The same for 64 steps of K, where `a` is packed 2:4. Of each four lanes, the even ones give their row's indices and
/// the odd ones those of eight rows further down. The first two give those of K = 0 to 31, and the others the rest.
///
/// # Safety
///
/// The contract of [`wgmma_sparse_64x256`] holds.
#[inline(always)]
pub unsafe fn wgmma_sparse_fp8_64x256(sums: &mut [f32; 128], a: u64, b: u64, indices: u32, accumulate: bool) {
    macro_rules! sum(($index:literal) => { sums[$index] });
    wgmma!(
        128 inout sum of "e4m3",
        "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; wgmma.mma_async.sp.sync.aligned.m64n256k64",
        "{a}, {b}, {indices}, 0, p, 1, 1; }}",
        a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate), indices = in(reg32) indices
    );
}

/// [`pin`] for a tile.
#[inline(always)]
pub fn pin_tile(tile: &mut [[f32; 4]; 8]) {
    tile.iter_mut().for_each(pin);
}

/// Keeps the compiler from computing an operand after the fence of the `wgmma` that reads it.
#[inline(always)]
pub fn pin_word(word: &mut u32) {
    // SAFETY: a comment does nothing.
    unsafe { asm!("/* {} */", inout(reg32) * word, options(nostack)) };
}

/// [`pin_word`] for a fragment.
#[inline(always)]
pub fn pin_words(words: &mut [u32; 4]) {
    words.iter_mut().for_each(pin_word);
}

/// Starts an m64n64k16 `wgmma` of two K-major matrices in shared memory.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with descriptors of filled panels. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch.
#[inline(always)]
pub unsafe fn wgmma_64x64(tile: &mut [[f32; 4]; 8], a: u64, b: u64, accumulate: bool) {
    macro_rules! sum(($index:literal) => { tile[$index / 4][$index % 4] });
    if accumulate {
        wgmma!(32 inout sum, "wgmma.mma_async.sync.aligned.m64n64k16", "{a}, {b}, 1, 1, 1, 0, 0;",
            a = in(reg64) a, b = in(reg64) b);
    } else {
        wgmma!(32 lateout sum, "wgmma.mma_async.sync.aligned.m64n64k16", "{a}, {b}, 0, 1, 1, 0, 0;",
            a = in(reg64) a, b = in(reg64) b);
    }
}

/// Starts adding an m64n64k16 `wgmma`, with a fragment of A in registers and an MN-major `b` in shared memory.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with the descriptor of filled panels. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch.
#[inline(always)]
pub unsafe fn wgmma_64x64_from_registers(tile: &mut [[f32; 4]; 8], a: [u32; 4], b: u64) {
    macro_rules! sum(($index:literal) => { tile[$index / 4][$index % 4] });
    wgmma!(
        32 inout sum, "wgmma.mma_async.sync.aligned.m64n64k16", "{{{p}, {q}, {r}, {s}}}, {b}, 1, 1, 1, 1;",
        p = in(reg32) a[0], q = in(reg32) a[1], r = in(reg32) a[2], s = in(reg32) a[3], b = in(reg64) b
    );
}

/// [`wgmma_64x64`] for two tiles side by side.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with descriptors of filled panels. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch.
#[inline(always)]
pub unsafe fn wgmma_64x128(tiles: [&mut [[f32; 4]; 8]; 2], a: u64, b: u64, accumulate: bool) {
    macro_rules! sum(($index:literal) => { tiles[$index / 32][$index / 4 % 8][$index % 4] });
    if accumulate {
        wgmma!(64 inout sum, "wgmma.mma_async.sync.aligned.m64n128k16", "{a}, {b}, 1, 1, 1, 0, 0;",
            a = in(reg64) a, b = in(reg64) b);
    } else {
        wgmma!(64 lateout sum, "wgmma.mma_async.sync.aligned.m64n128k16", "{a}, {b}, 0, 1, 1, 0, 0;",
            a = in(reg64) a, b = in(reg64) b);
    }
}

/// [`wgmma_64x64_from_registers`] for two tiles side by side.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with the descriptor of filled panels. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch.
#[inline(always)]
pub unsafe fn wgmma_64x128_from_registers(tiles: [&mut [[f32; 4]; 8]; 2], a: [u32; 4], b: u64) {
    macro_rules! sum(($index:literal) => { tiles[$index / 32][$index / 4 % 8][$index % 4] });
    wgmma!(
        64 inout sum, "wgmma.mma_async.sync.aligned.m64n128k16", "{{{p}, {q}, {r}, {s}}}, {b}, 1, 1, 1, 1;",
        p = in(reg32) a[0], q = in(reg32) a[1], r = in(reg32) a[2], s = in(reg32) a[3], b = in(reg64) b
    );
}

/// One `wgmma` whose N is a constant parameter, on the first `N / 2` accumulators.
macro_rules! wgmma_of_width {
    ($width:ident, $($rest:tt)*) => {
        match $width {
            16 => wgmma!(8 inout $($rest)*),
            32 => wgmma!(16 inout $($rest)*),
            64 => wgmma!(32 inout $($rest)*),
            96 => wgmma!(48 inout $($rest)*),
            _ => wgmma!(64 inout $($rest)*),
        }
    };
}

/// Starts adding an m64nNk16 `wgmma`, with a fragment of A in registers and a K-major `b` in shared memory. `N` is 16,
/// 32, 64, 96 or 128.
///
/// # Safety
///
/// The whole warpgroup calls it after a [`wgmma_fence`], with the descriptor of filled rows. The accumulators are not
/// used, and no operand is changed, until [`wgmma_wait`] has covered its batch.
#[inline(always)]
pub unsafe fn wgmma_from_registers<const N: u32>(sums: &mut [[f32; 4]; 16], a: [u32; 4], b: u64) {
    macro_rules! sum(($index:literal) => { sums[$index / 4][$index % 4] });
    wgmma_of_width!(
        N, sum, "wgmma.mma_async.sync.aligned.m64n{n}k16", "{{{p}, {q}, {r}, {s}}}, {b}, 1, 1, 1, 0;",
        n = const N, p = in(reg32) a[0], q = in(reg32) a[1], r = in(reg32) a[2], s = in(reg32) a[3], b = in(reg64) b
    );
}

/// The same for the kept half of a 2:4 fragment of 32 steps of K, with indices as `mma_sparse` takes them.
///
/// # Safety
///
/// The contract of [`wgmma_from_registers`] holds, and the two indices of each group of four rise.
#[inline(always)]
pub unsafe fn wgmma_sparse_from_registers<const N: u32, const PAIR: u32>(
    sums: &mut [[f32; 4]; 16],
    a: [u32; 4],
    b: u64,
    indices: u32,
) {
    macro_rules! sum(($index:literal) => { sums[$index / 4][$index % 4] });
    wgmma_of_width!(
        N, sum, "wgmma.mma_async.sp.sync.aligned.m64n{n}k32",
        "{{{p}, {q}, {r}, {s}}}, {b}, {indices}, {pair}, 1, 1, 1, 0;",
        n = const N, p = in(reg32) a[0], q = in(reg32) a[1], r = in(reg32) a[2], s = in(reg32) a[3], b = in(reg64) b,
        indices = in(reg32) indices, pair = const PAIR
    );
}
