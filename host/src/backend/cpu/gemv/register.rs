//! The vector registers of the GEMV kernels, which hold eight 32-bit lanes of each of one or two rows of weights.
//!
//! A wider register takes more rows and not more of a row, so every tier adds a row's products in the same order.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ptr::with_exposed_provenance;

use bytemuck::cast;

use crate::backend::cpu::array::array_of;

/// The 32-bit lanes that a register has for each row.
pub const LANES: usize = 8;

/// One row's part of a register.
pub type Lanes = [u32; LANES];

/// Where a register's rows are in memory.
#[derive(Clone, Copy)]
pub struct Place {
    /// The address in the first row.
    pub address: u64,
    /// The bytes from there to the same column of the register's next row.
    pub gap: u64,
}

impl Place {
    /// The same rows, so many bytes further on.
    #[inline(always)]
    pub fn advanced(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, ..self }
    }

    #[inline(always)]
    fn pointer<T>(self) -> *const T {
        with_exposed_provenance(self.address as usize)
    }
}

/// Four lanes for each value of a byte.
#[repr(align(64))]
pub struct Table(pub [[u32; 4]; 256]);

impl Table {
    /// The entries for the bytes 0 and 2 of one row.
    ///
    /// # Safety
    ///
    /// Those bytes are readable.
    #[inline(always)]
    unsafe fn entries(&self, place: Place) -> [[u32; 4]; 2] {
        // SAFETY: the caller guarantees the bytes.
        let [low, high] = unsafe { [place.pointer::<u8>().read(), place.advanced(2).pointer::<u8>().read()] };
        [self.0[usize::from(low)], self.0[usize::from(high)]]
    }
}

/// Lanes that each instruction takes as its own type. Only the constructors are unsafe, so a value is proof that the
/// CPU has the instructions.
pub trait Register: Copy {
    /// The rows in a register.
    const ROWS: usize;

    /// The same lanes for every row.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    unsafe fn new(lanes: Lanes) -> Self;

    /// Loads 32 bytes of each row.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions, and those bytes are readable.
    unsafe fn load(place: Place) -> Self;

    /// Loads 2, 4 or 8 bytes of each row, and repeats them across its lanes.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions, and those bytes are readable.
    unsafe fn load_repeated<const BYTES: usize>(place: Place) -> Self;

    /// Loads the table's entries for the bytes 0 and 2 of each row.
    ///
    /// # Safety
    ///
    /// The CPU has this type's instructions, and those bytes are readable.
    unsafe fn look_up(table: &Table, place: Place) -> Self;

    /// As [`Self::new`], on the proof of this register.
    #[inline(always)]
    fn with(self, lanes: Lanes) -> Self {
        // SAFETY: a register exists only if the CPU has its instructions.
        unsafe { Self::new(lanes) }
    }

    /// Keeps the bits of `mask` in every lane.
    fn and(self, mask: u32) -> Self;

    fn or(self, other: Self) -> Self;

    fn shift_left(self, count: u32) -> Self;

    /// Shifts each lane by its own count.
    fn shift_right(self, counts: Lanes) -> Self;

    /// Picks bytes within each run of 16, as `pshufb` does. A control byte is below 16, or has its top bit set for 0.
    fn shuffle(self, control: Self) -> Self;

    /// Adds the dot product of each lane's pairs of i16 to its i32, as `vpdpwssd` does.
    fn add_pairs(self, a: Self, b: Self) -> Self;

    /// Converts each i32 to the nearest f32.
    fn to_floats(self) -> Self;

    fn multiply(self, other: Self) -> Self;

    /// Computes `a b + self` as an FMA.
    fn add_product(self, a: Self, b: Self) -> Self;

    /// The smaller of two f32, of which neither is NaN.
    fn min(self, other: Self) -> Self;

    /// Adds the f32 lanes of each row, at distances 4, 2 and 1. The entries past [`Self::ROWS`] mean nothing.
    fn totals(self) -> [f32; 2];
}

/// Implements the lane-wise instructions of [`Register`] by x86 intrinsics, whose names differ only in the width.
#[cfg(target_arch = "x86_64")]
macro_rules! lane_wise {
    ($and:ident, $or:ident, $left:ident, $right:ident, $shuffle:ident, $convert:ident, $multiply:ident, $fma:ident,
     $min:ident) => {
        lane_wise!(and(self, mask: u32) = $and(self.0, self.with([mask; LANES]).0));
        lane_wise!(or(self, other: Self) = $or(self.0, other.0));
        lane_wise!(shift_left(self, count: u32) = $left(self.0, self.with([count; LANES]).0));
        lane_wise!(shift_right(self, counts: Lanes) = $right(self.0, self.with(counts).0));
        lane_wise!(shuffle(self, control: Self) = $shuffle(self.0, control.0));
        lane_wise!(to_floats(self) = $convert(self.0));
        lane_wise!(multiply(self, other: Self) = $multiply(cast(self.0), cast(other.0)));
        lane_wise!(add_product(self, a: Self, b: Self) = $fma(cast(a.0), cast(b.0), cast(self.0)));
        lane_wise!(min(self, other: Self) = $min(cast(self.0), cast(other.0)));
    };
    ($name:ident($($parameters:tt)*) = $result:expr) => {
        #[inline(always)]
        fn $name($($parameters)*) -> Self {
            // SAFETY: a register exists only if the CPU has its instructions.
            Self(cast(unsafe { $result }))
        }
    };
}

/// One row, with AVX2 and FMA.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct Avx2(__m256i);

#[cfg(target_arch = "x86_64")]
impl Register for Avx2 {
    const ROWS: usize = 1;

    #[inline(always)]
    unsafe fn new(lanes: Lanes) -> Self {
        Self(cast(lanes))
    }

    #[inline(always)]
    unsafe fn load(place: Place) -> Self {
        // SAFETY: the caller guarantees the instructions and the bytes.
        Self(unsafe { _mm256_loadu_si256(place.pointer()) })
    }

    #[inline(always)]
    unsafe fn load_repeated<const BYTES: usize>(place: Place) -> Self {
        // SAFETY: the caller guarantees the instructions and the bytes.
        Self(unsafe {
            match BYTES {
                2 => _mm256_set1_epi16(place.pointer::<i16>().read_unaligned()),
                4 => _mm256_set1_epi32(place.pointer::<i32>().read_unaligned()),
                _ => _mm256_set1_epi64x(place.pointer::<i64>().read_unaligned()),
            }
        })
    }

    #[inline(always)]
    unsafe fn look_up(table: &Table, place: Place) -> Self {
        // SAFETY: the caller guarantees the instructions and the bytes.
        unsafe {
            let [low, high] = table.entries(place);
            Self(_mm256_set_m128i(cast(high), cast(low)))
        }
    }

    lane_wise!(
        _mm256_and_si256,
        _mm256_or_si256,
        _mm256_sllv_epi32,
        _mm256_srlv_epi32,
        _mm256_shuffle_epi8,
        _mm256_cvtepi32_ps,
        _mm256_mul_ps,
        _mm256_fmadd_ps,
        _mm256_min_ps
    );
    lane_wise!(add_pairs(self, a: Self, b: Self) = _mm256_add_epi32(self.0, _mm256_madd_epi16(a.0, b.0)));

    #[inline(always)]
    fn totals(self) -> [f32; 2] {
        // SAFETY: a register exists only if the CPU has its instructions.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(cast(self.0)), _mm256_extractf128_ps::<1>(cast(self.0)));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            [_mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two))); 2]
        }
    }
}

/// Two rows, with AVX-512 F, BW, DQ and VNNI.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct Avx512(__m512i);

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    /// # Safety
    ///
    /// The CPU has this type's instructions.
    #[inline(always)]
    unsafe fn join(first: Avx2, second: Avx2) -> Self {
        // SAFETY: the caller guarantees the instructions.
        Self(unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first.0), second.0) })
    }
}

#[cfg(target_arch = "x86_64")]
impl Register for Avx512 {
    const ROWS: usize = 2;

    #[inline(always)]
    unsafe fn new(lanes: Lanes) -> Self {
        // SAFETY: the caller guarantees the instructions.
        Self(unsafe { _mm512_broadcast_i64x4(cast(lanes)) })
    }

    #[inline(always)]
    unsafe fn load(place: Place) -> Self {
        // SAFETY: the caller guarantees the instructions and the bytes of both rows.
        unsafe { Self::join(Avx2::load(place), Avx2::load(place.advanced(place.gap))) }
    }

    #[inline(always)]
    unsafe fn load_repeated<const BYTES: usize>(place: Place) -> Self {
        let second = place.advanced(place.gap);
        // SAFETY: the caller guarantees the instructions and the bytes of both rows.
        unsafe { Self::join(Avx2::load_repeated::<BYTES>(place), Avx2::load_repeated::<BYTES>(second)) }
    }

    #[inline(always)]
    unsafe fn look_up(table: &Table, place: Place) -> Self {
        // SAFETY: the caller guarantees the instructions and the bytes of both rows.
        unsafe { Self::join(Avx2::look_up(table, place), Avx2::look_up(table, place.advanced(place.gap))) }
    }

    lane_wise!(
        _mm512_and_si512,
        _mm512_or_si512,
        _mm512_sllv_epi32,
        _mm512_srlv_epi32,
        _mm512_shuffle_epi8,
        _mm512_cvtepi32_ps,
        _mm512_mul_ps,
        _mm512_fmadd_ps,
        _mm512_min_ps
    );
    // No sum saturates. LLVM would split the wrapping instruction in two, for a latency that does not matter here.
    lane_wise!(add_pairs(self, a: Self, b: Self) = _mm512_dpwssds_epi32(self.0, a.0, b.0));

    #[inline(always)]
    fn totals(self) -> [f32; 2] {
        // SAFETY: a register exists only if the CPU has its instructions.
        unsafe {
            let eight = cast(self.0);
            let four = _mm512_add_ps(eight, _mm512_shuffle_f32x4::<0b10_11_00_01>(eight, eight));
            let two = _mm512_add_ps(four, _mm512_permute_ps::<0b01_00_11_10>(four));
            let one = _mm512_add_ps(two, _mm512_movehdup_ps(two));
            [_mm512_cvtss_f32(one), _mm_cvtss_f32(_mm512_extractf32x4_ps::<2>(one))]
        }
    }
}

/// One row, on any CPU.
#[derive(Clone, Copy)]
pub struct Portable(Lanes);

impl Portable {
    #[inline(always)]
    fn float(self, lane: usize) -> f32 {
        f32::from_bits(self.0[lane])
    }

    #[inline(always)]
    fn of_floats(value: impl Fn(usize) -> f32) -> Self {
        Self(array_of(|lane| value(lane).to_bits()))
    }
}

impl Register for Portable {
    const ROWS: usize = 1;

    #[inline(always)]
    unsafe fn new(lanes: Lanes) -> Self {
        Self(lanes)
    }

    #[inline(always)]
    unsafe fn load(place: Place) -> Self {
        // SAFETY: the caller guarantees the bytes.
        Self(unsafe { place.pointer::<Lanes>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_repeated<const BYTES: usize>(place: Place) -> Self {
        // SAFETY: the caller guarantees the bytes.
        let bytes = unsafe { place.pointer::<[u8; BYTES]>().read() };
        Self(cast::<[u8; 32], _>(array_of(|index| bytes[index % BYTES])))
    }

    #[inline(always)]
    unsafe fn look_up(table: &Table, place: Place) -> Self {
        // SAFETY: the caller guarantees the bytes.
        Self(cast(unsafe { table.entries(place) }))
    }

    #[inline(always)]
    fn and(self, mask: u32) -> Self {
        Self(array_of(|lane| self.0[lane] & mask))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(array_of(|lane| self.0[lane] | other.0[lane]))
    }

    #[inline(always)]
    fn shift_left(self, count: u32) -> Self {
        Self(array_of(|lane| self.0[lane] << count))
    }

    #[inline(always)]
    fn shift_right(self, counts: Lanes) -> Self {
        Self(array_of(|lane| self.0[lane] >> counts[lane]))
    }

    #[inline(always)]
    fn shuffle(self, control: Self) -> Self {
        let (bytes, control): ([[u8; 16]; 2], [[u8; 16]; 2]) = (cast(self.0), cast(control.0));
        Self(cast([pick(bytes[0], control[0]), pick(bytes[1], control[1])]))
    }

    #[inline(always)]
    fn add_pairs(self, a: Self, b: Self) -> Self {
        let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(a.0), cast(b.0));
        let product = |index: usize| i32::from(a[index]) * i32::from(b[index]);
        Self(array_of(|lane| self.0[lane].wrapping_add_signed(product(2 * lane) + product(2 * lane + 1))))
    }

    #[inline(always)]
    fn to_floats(self) -> Self {
        Self::of_floats(|lane| self.0[lane] as i32 as f32)
    }

    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        Self::of_floats(|lane| self.float(lane) * other.float(lane))
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        Self::of_floats(|lane| a.float(lane).mul_add(b.float(lane), self.float(lane)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::of_floats(|lane| self.float(lane).min(other.float(lane)))
    }

    #[inline(always)]
    fn totals(self) -> [f32; 2] {
        let four: [f32; 4] = array_of(|lane| self.float(lane) + self.float(lane + 4));
        [(four[0] + four[2]) + (four[1] + four[3]); 2]
    }
}

/// The bytes of a table at some indices, or 0 for an index past its end.
#[inline(always)]
fn pick(table: [u8; 16], indices: [u8; 16]) -> [u8; 16] {
    // The compiler vectorizes the other lane-wise loops for NEON, but does not find `tbl`.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every such CPU has NEON.
    return cast(unsafe { std::arch::aarch64::vqtbl1q_u8(cast(table), cast(indices)) });
    #[cfg(not(target_arch = "aarch64"))]
    array_of(|byte| table.get(usize::from(indices[byte])).copied().unwrap_or(0))
}
