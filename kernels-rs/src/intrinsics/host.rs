//! What each instruction of `ptx.rs` does, for the host. Those that join threads go through the simulator.

use core::array::from_fn;
use core::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use half::{bf16, f16};

use crate::simulator::{self, exchange};
pub use crate::simulator::{block_index, cp_async_commit, sync_block, thread_index};

#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

#[inline(always)]
pub fn sqrt(x: f32) -> f32 {
    x.sqrt()
}

#[inline(always)]
pub fn select(condition: bool, yes: f32, no: f32) -> f32 {
    if condition { yes } else { no }
}

pub fn fast_exp2(x: f32) -> f32 {
    x.exp2()
}

#[inline(always)]
pub fn pack_bf16(low: f32, high: f32) -> u32 {
    // Without branches, so that loops over it vectorize.
    let round =
        |x: f32| if x.is_nan() { 0x7fff } else { x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16 };
    round(low) | round(high) << 16
}

#[inline(always)]
pub fn pack_f16(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16
}

#[inline(always)]
pub fn widen_f16(bits: u32) -> f32 {
    f16::from_bits(bits as u16).to_f32()
}

pub fn fma_bf16x2(a: u32, b: u32, c: u32) -> u32 {
    let [low, high] = [0, 16].map(|shift| {
        let [a, b, c] = [a, b, c].map(|pair| bf16::from_bits((pair >> shift) as u16).to_f64());
        u32::from(bf16::from_f64(a.mul_add(b, c)).to_bits())
    });
    low | high << 16
}

pub fn min_bf16x2(a: u32, b: u32) -> u32 {
    by_halves(a, b, bf16::min)
}

pub fn max_bf16x2(a: u32, b: u32) -> u32 {
    by_halves(a, b, bf16::max)
}

fn by_halves(a: u32, b: u32, pick: impl Fn(bf16, bf16) -> bf16) -> u32 {
    let half = |pair: u32, shift: u32| bf16::from_bits((pair >> shift) as u16);
    [0, 16].into_iter().map(|shift| u32::from(pick(half(a, shift), half(b, shift)).to_bits()) << shift).sum()
}

pub fn permute(low: u32, high: u32, places: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(from_fn(|index| {
        let place = places as usize >> (4 * index);
        if place & 8 == 0 { bytes[place & 7] } else { (bytes[place & 7] as i8 >> 7) as u8 }
    }))
}

#[inline(always)]
pub fn add_if_above(sum: u32, term: u32, a: f32, b: f32) -> u32 {
    sum.wrapping_add(if (a > b) | (a.is_nan() & !b.is_nan()) { term } else { 0 })
}

pub fn in_register(constant: u32) -> u32 {
    constant
}

pub fn both_halves(bits: u32) -> u32 {
    bits & 0xffff | bits << 16
}

macro_rules! global_access {
    ($load:ident, $store:ident, $stored:ty, $value:ty) => {
        /// # Safety
        ///
        /// The element at `address` is allocated, aligned to its size, and not written by another thread.
        #[inline(always)]
        pub unsafe fn $load(address: u64) -> $value {
            debug_assert!(address.is_multiple_of(size_of::<$stored>() as u64), "a GPU faults on this misaligned load");
            with_exposed_provenance::<$stored>(address as usize).read().into()
        }

        /// # Safety
        ///
        /// The element at `address` is allocated, aligned to its size, and not used by another thread.
        #[inline(always)]
        pub unsafe fn $store(address: u64, value: $value) {
            debug_assert!(address.is_multiple_of(size_of::<$stored>() as u64), "a GPU faults on this misaligned store");
            with_exposed_provenance_mut::<$stored>(address as usize).write(value as $stored);
        }
    };
}

global_access!(load_8, store_8, u8, u32);
global_access!(load_16, store_16, u16, u32);
global_access!(load_32, store_32, u32, u32);
global_access!(load_128, store_128, [u32; 4], [u32; 4]);

/// # Safety
///
/// The whole warp calls it.
pub unsafe fn sync_warp() {
    exchange([]);
}

/// # Safety
///
/// The whole warp calls it.
pub unsafe fn shuffle(value: u32, source: u32) -> u32 {
    exchange([value])[source as usize % 32][0]
}

/// # Safety
///
/// The whole warp calls it.
pub unsafe fn ballot(vote: bool) -> u32 {
    exchange([u32::from(vote)]).iter().enumerate().map(|(lane, [vote])| vote << lane).sum()
}

pub fn shared_base() -> u32 {
    0
}

/// # Safety
///
/// `address` is a valid shared address of 4 bytes.
pub unsafe fn load_shared(address: u32) -> u32 {
    simulator::shared_word(address, |word| *word)
}

/// # Safety
///
/// `address` is a valid shared address of 4 bytes.
pub unsafe fn store_shared(address: u32, value: u32) {
    simulator::shared_word(address, |word| *word = value);
}

/// # Safety
///
/// `address` is a valid shared address of 8 bytes.
pub unsafe fn load_shared_64(address: u32) -> [u32; 2] {
    assert!(address.is_multiple_of(8), "a GPU faults on this misaligned load");
    [load_shared(address), load_shared(address + 4)]
}

/// # Safety
///
/// `address` is a valid shared address of 16 bytes.
pub unsafe fn load_shared_128(address: u32) -> [u32; 4] {
    assert!(address.is_multiple_of(16), "a GPU faults on this misaligned load");
    from_fn(|index| load_shared(address + 4 * index as u32))
}

/// # Safety
///
/// Both addresses are aligned to 16, and the `bytes` at `source`, at most 16, are allocated. `destination` is a valid
/// shared address that no thread uses until the copy has been waited for.
pub unsafe fn cp_async(destination: u32, source: u64, bytes: u32) {
    assert!(destination.is_multiple_of(16) && source.is_multiple_of(16), "a GPU faults on this misaligned copy");
    let byte = |index: u32| if index < bytes { load_8(source + u64::from(index)) as u8 } else { 0 };
    for at in (0..16).step_by(4) {
        simulator::store_later(destination + at, u32::from_le_bytes(from_fn(|index| byte(at + index as u32))));
    }
}

pub fn cp_async_wait<const PENDING: usize>() {
    simulator::land_copies(PENDING);
}

/// # Safety
///
/// The whole warp calls it, each lane with a valid shared address of 16 bytes.
pub unsafe fn ldmatrix<const TRANSPOSE: bool>(row_address: u32) -> [u32; 4] {
    let rows = exchange(load_shared_128(row_address));
    let (row, pair) = (super::lane() as usize / 4, super::lane() as usize % 4);
    from_fn(|matrix| {
        let transposed = |source_row: usize| rows[8 * matrix + source_row][row / 2] >> (row % 2 * 16) & 0xffff;
        if TRANSPOSE { transposed(2 * pair) | transposed(2 * pair + 1) << 16 } else { rows[8 * matrix + row][pair] }
    })
}

/// # Safety
///
/// The whole warp calls it.
pub unsafe fn movmatrix(pair: u32) -> u32 {
    let (lanes, lane) = (exchange([pair]), super::lane() as usize);
    let of_row = |row: usize| lanes[4 * row + lane / 8][0] >> (lane / 4 % 2 * 16) & 0xffff;
    of_row(lane % 4 * 2) | of_row(lane % 4 * 2 + 1) << 16
}

/// # Safety
///
/// The whole warp calls it.
pub unsafe fn mma(sum: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    let lanes = exchange([a[0], a[1], a[2], a[3], b[0], b[1]]);
    let value = |row: usize, register: usize, k: usize| {
        f32::from_bits(lanes[row % 8 * 4 + k % 8 / 2][register] >> (k % 2 * 16) << 16)
    };
    let lane = super::lane() as usize;
    for (index, sum) in sum.iter_mut().enumerate() {
        let (row, col) = (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
        for k in 0..16 {
            *sum = fma(value(row, row / 8 + k / 8 * 2, k), value(col, 4 + k / 8, k), *sum);
        }
    }
}

/// # Safety
///
/// The whole warp calls it, and the two indices of each group of four rise.
pub unsafe fn mma_sparse<const PAIR: u32>(sum: &mut [f32; 4], a: [u32; 4], b: [u32; 4], indices: u32) {
    let lanes = exchange([a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], indices]);
    let value = |word: u32, half: usize| f32::from_bits(word >> (half * 16) << 16);
    let lane = super::lane() as usize;
    for (index, sum) in sum.iter_mut().enumerate() {
        let (row, col) = (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
        for group in 0..8 {
            let places =
                lanes[row % 8 * 4 + 2 * PAIR as usize + group / 4][8] as usize >> (row / 8 * 16 + group % 4 * 4);
            assert!(places & 3 < places >> 2 & 3, "a GPU's result is undefined for these indices");
            for kept in 0..2 {
                let k = 4 * group + (places >> (2 * kept) & 3);
                let weight = value(lanes[row % 8 * 4 + group % 4][row / 8 + group / 4 * 2], kept);
                *sum = fma(weight, value(lanes[col * 4 + k % 8 / 2][4 + k / 8], k % 2), *sum);
            }
        }
    }
}

/// # Safety
///
/// If it `is_wanted`, `address` is a valid shared address of 16 bytes.
pub unsafe fn load_shared_128_if(is_wanted: bool, address: u32, words: &mut [u32; 4]) {
    if is_wanted {
        *words = load_shared_128(address);
    }
}

/// # Safety
///
/// The element at `address` is allocated, aligned to its size, and not used by another thread.
pub unsafe fn add_to_global(address: u64, term: f32) {
    store_32(address, (f32::from_bits(load_32(address)) + term).to_bits());
}

/// # Safety
///
/// The word at `address` is allocated and aligned.
pub unsafe fn load_acquire(address: u64) -> u32 {
    let flag = load_32(address);
    assert!(flag != 0, "blocks run in order here, so a flag that is not set yet never will be");
    flag
}

/// # Safety
///
/// `address` is a valid shared address of 2 bytes.
pub unsafe fn load_shared_16(address: u32) -> u32 {
    assert!(address.is_multiple_of(2), "a GPU faults on this misaligned load");
    load_shared(address & !3) >> (address % 4 * 8) & 0xffff
}

/// # Safety
///
/// `address` is a valid shared address of 16 bytes.
pub unsafe fn store_shared_128(address: u32, words: [u32; 4]) {
    assert!(address.is_multiple_of(16), "a GPU faults on this misaligned store");
    (0..).zip(words).for_each(|(index, word)| store_shared(address + 4 * index, word));
}

/// # Safety
///
/// The contract of `cp_async` holds for so many bytes.
pub unsafe fn stream_async(destination: u32, source: u64, inside: bool) {
    cp_async(destination, source, if inside { 16 } else { 0 });
}

/// # Safety
///
/// `address` is allocated.
pub unsafe fn prefetch_line(_address: u64) {}

/// # Safety
///
/// The 8 bytes at `address` are allocated, aligned to their size, and not used by another thread.
pub unsafe fn store_64(address: u64, [a, b]: [u32; 2]) {
    assert!(address.is_multiple_of(8), "a GPU faults on this misaligned store");
    store_32(address, a);
    store_32(address + 4, b);
}

/// # Safety
///
/// The whole block of `THREADS` calls it. Only Hopper's kernels have more.
pub unsafe fn sync_first<const THREADS: u32>() {
    sync_block();
}

pub fn wait_for_prior_grid() {}

pub fn fast_reciprocal(x: f32) -> f32 {
    x.recip()
}

pub use self::{
    block_index as fresh_block_index, load_128 as load_128_from_l2, store_32 as store_release,
    thread_index as fresh_thread_index,
};
