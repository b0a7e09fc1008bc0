//! Hopper's warpgroup products.

use core::arch::asm;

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

/// One product, whose sums are `$use`d, with the text before them, the text after them, and its other operands.
macro_rules! wgmma {
    (32 $($rest:tt)*) => {
        wgmma!([1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31] $($rest)*)
    };
    (64 $($rest:tt)*) => {
        wgmma!([
            1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38
            39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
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
    ([$($index:literal)*] $use:ident $sum:ident, $before:literal, $after:literal, $($operands:tt)*) => {
        asm!(
            concat!($before, ".f32.bf16.bf16 {{{0}", $(", {", $index, "}",)* "}}, ", $after),
            $use(reg32) $sum!(0), $($use(reg32) $sum!($index),)* $($operands)*, options(nostack)
        )
    };
}

/// Starts a 64 x 16 by 16 x 256 product of two matrices in shared memory, given by their descriptors.
#[inline(always)]
pub unsafe fn wgmma_64x256<const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
    sums: &mut [f32; 128],
    a: u64,
    b: u64,
    accumulate: bool,
) {
    macro_rules! sum(($index:literal) => { sums[$index] });
    wgmma!(
        128 inout sum, "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; wgmma.mma_async.sync.aligned.m64n256k16",
        "{a}, {b}, p, 1, 1, {turn_a}, {turn_b}; }}",
        a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate),
        turn_a = const A_TRANSPOSED as u32, turn_b = const B_TRANSPOSED as u32
    );
}

/// The same at twice the depth, with a packed 2:4 `a`, whose indices are as `mma_sparse` takes them.
#[inline(always)]
pub unsafe fn wgmma_sparse<const PAIR: u32>(sums: &mut [f32; 128], [a, b]: [u64; 2], indices: u32, accumulate: bool) {
    macro_rules! sum(($index:literal) => { sums[$index] });
    wgmma!(
        128 inout sum, "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0; wgmma.mma_async.sp.sync.aligned.m64n256k32",
        "{a}, {b}, {indices}, {pair}, p, 1, 1, 0, 0; }}",
        a = in(reg64) a, b = in(reg64) b, accumulate = in(reg32) u32::from(accumulate),
        indices = in(reg32) indices, pair = const PAIR
    );
}

/// [`pin`] for a tile.
#[inline(always)]
pub unsafe fn pin_tile(tile: &mut [[f32; 4]; 8]) {
    tile.iter_mut().for_each(|four| pin(four));
}

/// Likewise for an operand.
#[inline(always)]
pub unsafe fn pin_word(word: &mut u32) {
    asm!("/* {} */", inout(reg32) * word, options(nostack));
}

#[inline(always)]
pub unsafe fn pin_words(words: &mut [u32; 4]) {
    words.iter_mut().for_each(|word| pin_word(word));
}

/// Starts a 64 x 16 by 16 x 64 product of two matrices in shared memory, both with their depth along the rows.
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

/// Starts adding the same, with `a` as `mma` takes it and a depth-major `b`.
#[inline(always)]
pub unsafe fn wgmma_64x64_from_registers(tile: &mut [[f32; 4]; 8], [p, q, r, s]: [u32; 4], b: u64) {
    macro_rules! sum(($index:literal) => { tile[$index / 4][$index % 4] });
    wgmma!(
        32 inout sum, "wgmma.mma_async.sync.aligned.m64n64k16", "{{{p}, {q}, {r}, {s}}}, {b}, 1, 1, 1, 1;",
        p = in(reg32) p, q = in(reg32) q, r = in(reg32) r, s = in(reg32) s, b = in(reg64) b
    );
}

/// [`wgmma_64x64`] for two tiles side by side.
#[inline(always)]
pub unsafe fn wgmma_64x128(tiles: &mut [[[f32; 4]; 8]; 2], a: u64, b: u64, accumulate: bool) {
    macro_rules! sum(($index:literal) => { tiles[$index / 32][$index / 4 % 8][$index % 4] });
    if accumulate {
        wgmma!(64 inout sum, "wgmma.mma_async.sync.aligned.m64n128k16", "{a}, {b}, 1, 1, 1, 0, 0;",
            a = in(reg64) a, b = in(reg64) b);
    } else {
        wgmma!(64 lateout sum, "wgmma.mma_async.sync.aligned.m64n128k16", "{a}, {b}, 0, 1, 1, 0, 0;",
            a = in(reg64) a, b = in(reg64) b);
    }
}

/// Likewise for [`wgmma_64x64_from_registers`].
#[inline(always)]
pub unsafe fn wgmma_64x128_from_registers(tiles: [&mut [[f32; 4]; 8]; 2], [p, q, r, s]: [u32; 4], b: u64) {
    macro_rules! sum(($index:literal) => { tiles[$index / 32][$index / 4 % 8][$index % 4] });
    wgmma!(
        64 inout sum, "wgmma.mma_async.sync.aligned.m64n128k16", "{{{p}, {q}, {r}, {s}}}, {b}, 1, 1, 1, 1;",
        p = in(reg32) p, q = in(reg32) q, r = in(reg32) r, s = in(reg32) s, b = in(reg64) b
    );
}
