//! Instructions of sm_80 and later. Global addresses are `u64`, shared ones `u32`.

use core::arch::{asm, global_asm, nvptx};
pub use core::f32::math::{mul_add as fma, sqrt};

global_asm!(".extern .shared .align 1024 .b8 dynamic_shared[];");

/// Rust has no attribute for these directives: the PTX build lifts this comment into the entry's header.
#[inline(always)]
pub fn launch_bounds<const THREADS: u32, const RESIDENT: u32>() {
    // SAFETY: a comment does nothing.
    unsafe { asm!("// entry: .maxntid {} .minnctapersm {}", const THREADS, const RESIDENT, options(nomem, nostack)) };
}

/// Caps a thread's registers, in the same way.
#[inline(always)]
pub fn register_limit<const REGISTERS: u32>() {
    // SAFETY: a comment does nothing.
    unsafe { asm!("// entry: .maxnreg {}", const REGISTERS, options(nomem, nostack)) };
}

#[inline(always)]
pub fn thread_index() -> u32 {
    // SAFETY: it only reads a special register.
    unsafe { nvptx::_thread_idx_x() as u32 }
}

#[inline(always)]
pub fn block_index() -> u32 {
    // SAFETY: it only reads a special register.
    unsafe { nvptx::_block_idx_x() as u32 }
}

/// [`thread_index`], read anew: what follows from it is then computed where it is used, and not held in registers.
#[inline(always)]
pub fn fresh_thread_index() -> u32 {
    let index;
    // SAFETY: it only reads a special register.
    unsafe { asm!("mov.u32 {}, %tid.x;", out(reg32) index, options(nostack)) };
    index
}

/// [`block_index`], read anew, so that what follows from it is not held in registers.
#[inline(always)]
pub fn fresh_block_index() -> u32 {
    let index;
    // SAFETY: it only reads a special register.
    unsafe { asm!("mov.u32 {}, %ctaid.x;", out(reg32) index, options(nostack)) };
    index
}

/// # Safety
///
/// The whole block calls it, but for threads that have exited.
#[inline(always)]
pub unsafe fn sync_block() {
    nvptx::_syncthreads();
}

/// [`sync_block`] for some of the block's threads.
///
/// # Safety
///
/// The block's first `THREADS` call it, which are whole warps.
#[inline(always)]
pub unsafe fn sync_first<const THREADS: u32>() {
    asm!("bar.sync 1, {};", const THREADS, options(nostack));
}

/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn sync_warp() {
    asm!("bar.warp.sync -1;", options(nostack));
}

/// The `value` of lane `source`.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn shuffle(value: u32, source: u32) -> u32 {
    let result;
    asm!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", out(reg32) result, in(reg32) value, in(reg32) source, options(nomem));
    result
}

/// One bit for each lane whose `vote` is true.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn ballot(vote: bool) -> u32 {
    let result;
    asm!(
        "{{ .reg .pred p; setp.ne.u32 p, {}, 0; vote.sync.ballot.b32 {}, p, -1; }}",
        in(reg32) u32::from(vote), out(reg32) result, options(nomem)
    );
    result
}

macro_rules! scalar_access {
    ($load:ident, $store:ident, $suffix:literal) => {
        /// # Safety
        ///
        /// The element at `address` is allocated, aligned to its size, and not written by another thread.
        #[inline(always)]
        pub unsafe fn $load(address: u64) -> u32 {
            let value;
            asm!(
                concat!("ld.global.", $suffix, " {}, [{}];"),
                out(reg32) value, in(reg64) address, options(pure, readonly, nostack)
            );
            value
        }

        /// # Safety
        ///
        /// The element at `address` is allocated, aligned to its size, and not used by another thread.
        #[inline(always)]
        pub unsafe fn $store(address: u64, value: u32) {
            asm!(concat!("st.global.", $suffix, " [{}], {};"), in(reg64) address, in(reg32) value, options(nostack));
        }
    };
}

scalar_access!(load_8, store_8, "u8");
scalar_access!(load_16, store_16, "u16");
scalar_access!(load_32, store_32, "u32");

/// # Safety
///
/// The 16 bytes at `address` are allocated, aligned to their size, and not written by another thread.
#[inline(always)]
pub unsafe fn load_128(address: u64) -> [u32; 4] {
    let (a, b, c, d);
    asm!(
        "ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address, options(pure, readonly, nostack)
    );
    [a, b, c, d]
}

/// # Safety
///
/// The 16 bytes at `address` are allocated, aligned to their size, and not used by another thread.
#[inline(always)]
pub unsafe fn store_128(address: u64, [a, b, c, d]: [u32; 4]) {
    asm!(
        "st.global.v4.u32 [{}], {{{}, {}, {}, {}}};",
        in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack)
    );
}

/// # Safety
///
/// The 8 bytes at `address` are allocated, aligned to their size, and not used by another thread.
#[inline(always)]
pub unsafe fn store_64(address: u64, [a, b]: [u32; 2]) {
    asm!("st.global.v2.u32 [{}], {{{}, {}}};", in(reg64) address, in(reg32) a, in(reg32) b, options(nostack));
}

/// Adds to an f32 without waiting for its old value. A subnormal term or sum may become 0.
///
/// # Safety
///
/// The element at `address` is allocated, aligned to its size, and not used by another thread.
#[inline(always)]
pub unsafe fn add_to_global(address: u64, term: f32) {
    asm!("red.global.add.f32 [{}], {};", in(reg64) address, in(reg32) term, options(nostack));
}

/// Stores a flag. Whoever [acquires](load_acquire) it sees all stores that this thread has made or seen.
///
/// # Safety
///
/// The word at `address` is allocated and aligned.
#[inline(always)]
pub unsafe fn store_release(address: u64, value: u32) {
    asm!("st.release.gpu.global.u32 [{}], {};", in(reg64) address, in(reg32) value, options(nostack));
}

/// Loads a flag that another block [releases](store_release).
///
/// # Safety
///
/// The word at `address` is allocated and aligned.
#[inline(always)]
pub unsafe fn load_acquire(address: u64) -> u32 {
    let value;
    asm!("ld.acquire.gpu.global.u32 {}, [{}];", out(reg32) value, in(reg64) address, options(nostack));
    value
}

/// [`load_128`] of what another block has written meanwhile.
///
/// # Safety
///
/// The 16 bytes at `address` are allocated and aligned, and this warp has acquired their writer's flag.
#[inline(always)]
pub unsafe fn load_128_from_l2(address: u64) -> [u32; 4] {
    let (a, b, c, d);
    asm!(
        "ld.global.cg.v4.u32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address, options(nostack)
    );
    [a, b, c, d]
}

/// Starts bringing one cache line into L2.
///
/// # Safety
///
/// `address` is allocated.
#[inline(always)]
pub unsafe fn prefetch_line(address: u64) {
    asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack));
}

/// Waits until the kernel before this one has finished, and its stores can be seen. Only on Hopper can it still run.
#[inline(always)]
pub fn wait_for_prior_grid() {
    // SAFETY: it only waits.
    #[cfg(target_feature = "sm_90a")]
    unsafe {
        asm!("griddepcontrol.wait;", options(nostack))
    };
}

/// The address of the block's shared memory, a multiple of 1024.
#[inline(always)]
pub fn shared_base() -> u32 {
    let address;
    // SAFETY: it only takes an address.
    unsafe { asm!("mov.u32 {}, dynamic_shared;", out(reg32) address, options(pure, nomem, nostack)) };
    address
}

/// # Safety
///
/// `address` is a valid shared address of 4 bytes.
#[inline(always)]
pub unsafe fn load_shared(address: u32) -> u32 {
    let value;
    asm!("ld.shared.u32 {}, [{}];", out(reg32) value, in(reg32) address, options(nostack));
    value
}

/// # Safety
///
/// `address` is a valid shared address of 4 bytes.
#[inline(always)]
pub unsafe fn store_shared(address: u32, value: u32) {
    asm!("st.shared.u32 [{}], {};", in(reg32) address, in(reg32) value, options(nostack));
}

/// # Safety
///
/// `address` is a valid shared address of 8 bytes.
#[inline(always)]
pub unsafe fn load_shared_64(address: u32) -> [u32; 2] {
    let (a, b);
    asm!("ld.shared.v2.u32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg32) address, options(nostack));
    [a, b]
}

/// # Safety
///
/// `address` is a valid shared address of 16 bytes.
#[inline(always)]
pub unsafe fn load_shared_128(address: u32) -> [u32; 4] {
    let (a, b, c, d);
    asm!(
        "ld.shared.v4.u32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address, options(nostack)
    );
    [a, b, c, d]
}

/// # Safety
///
/// `address` is a valid shared address of 2 bytes.
#[inline(always)]
pub unsafe fn load_shared_16(address: u32) -> u32 {
    let value;
    asm!("ld.shared.u16 {}, [{}];", out(reg32) value, in(reg32) address, options(nostack));
    value
}

/// # Safety
///
/// `address` is a valid shared address of 16 bytes.
#[inline(always)]
pub unsafe fn store_shared_128(address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "st.shared.v4.u32 [{}], {{{}, {}, {}, {}}};",
        in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(nostack)
    );
}

/// [`load_shared_128`] without a branch. Lanes that do not want it keep their `words`.
///
/// # Safety
///
/// If it `is_wanted`, `address` is a valid shared address of 16 bytes.
#[inline(always)]
pub unsafe fn load_shared_128_if(is_wanted: bool, address: u32, [a, b, c, d]: &mut [u32; 4]) {
    asm!(
        "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p ld.shared.v4.u32 {{{}, {}, {}, {}}}, [{}]; }}",
        in(reg32) u32::from(is_wanted), inout(reg32) *a, inout(reg32) *b, inout(reg32) *c, inout(reg32) *d,
        in(reg32) address, options(nostack)
    );
}

/// Starts filling 16 shared bytes: `bytes` of them from `source`, the rest with zeros.
///
/// # Safety
///
/// Both addresses are aligned to 16, and the `bytes` at `source`, at most 16, are allocated. `destination` is a valid
/// shared address that no thread uses until the copy has been waited for.
#[inline(always)]
pub unsafe fn cp_async(destination: u32, source: u64, bytes: u32) {
    asm!(
        "cp.async.cg.shared.global [{}], [{}], 16, {};",
        in(reg32) destination, in(reg64) source, in(reg32) bytes, options(nostack)
    );
}

/// [`cp_async`] of 16 bytes of weights, or of zeros if they are not `inside` their matrix.
///
/// It gives L2 no hint to evict them first, because the assembler turns some such copies into illegal instructions.
///
/// # Safety
///
/// The contract of [`cp_async`] holds for so many bytes.
#[inline(always)]
pub unsafe fn stream_async(destination: u32, source: u64, inside: bool) {
    asm!(
        "{{ .reg .pred outside; setp.eq.u32 outside, {}, 0; cp.async.cg.shared.global.L2::128B [{}], [{}], 16, outside; }}",
        in(reg32) u32::from(inside), in(reg32) destination, in(reg64) source, options(nostack)
    );
}

/// Closes a group of this thread's copies.
#[inline(always)]
pub fn cp_async_commit() {
    // SAFETY: it only groups copies that have started already.
    unsafe { asm!("cp.async.commit_group;", options(nostack)) };
}

/// Waits until all but the newest `PENDING` groups of this thread's copies have landed.
#[inline(always)]
pub fn cp_async_wait<const PENDING: usize>() {
    // SAFETY: it only waits for copies that have started already.
    unsafe { asm!("cp.async.wait_group {};", const PENDING, options(nostack)) };
}

/// Loads four 8 x 8 matrices of 16-bit values; lane `8i + r` names row `r` of matrix `i`.
///
/// # Safety
///
/// The whole warp calls it, each lane with a valid shared address of 16 bytes.
#[inline(always)]
pub unsafe fn ldmatrix<const TRANSPOSE: bool>(row_address: u32) -> [u32; 4] {
    let (a, b, c, d);
    macro_rules! ldmatrix {
        ($modifier:literal) => {
            asm!(
                concat!("ldmatrix.sync.aligned.m8n8.x4", $modifier, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) row_address, options(nostack)
            )
        };
    }
    if TRANSPOSE {
        ldmatrix!(".trans")
    } else {
        ldmatrix!("")
    }
    [a, b, c, d]
}

/// Transposes an 8 x 8 matrix of 16-bit values, of which lane `4r + p` has pair `p` of row `r`.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn movmatrix(pair: u32) -> u32 {
    let moved;
    asm!("movmatrix.sync.aligned.m8n8.trans.b16 {}, {};", out(reg32) moved, in(reg32) pair, options(nomem, nostack));
    moved
}

/// `mma.sync` of shape m16n8k16: adds `a b` to `sum` on the tensor cores, for bf16 fragments.
///
/// # Safety
///
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn mma(sum: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
        "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};",
        inout(reg32) sum[0], inout(reg32) sum[1], inout(reg32) sum[2], inout(reg32) sum[3],
        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1],
        options(nomem, nostack)
    );
}

/// `mma.sp` of shape m16n8k32: adds `a b` to `sum`, where `a` is the kept half of a 2:4 fragment.
///
/// Of each four lanes, the two of `PAIR` give the indices: the first those of K = 0 to 15 and the second the rest,
/// each with its row's in the low half and those of eight rows further down in the high half.
///
/// # Safety
///
/// The whole warp calls it, and the two indices of each group of four rise.
#[inline(always)]
pub unsafe fn mma_sparse<const PAIR: u32>(sum: &mut [f32; 4], a: [u32; 4], b: [u32; 4], indices: u32) {
    asm!(
        "mma.sp.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32 {{{0}, {1}, {2}, {3}}},",
        "{{{4}, {5}, {6}, {7}}}, {{{8}, {9}, {10}, {11}}}, {{{0}, {1}, {2}, {3}}}, {12}, {13};",
        inout(reg32) sum[0], inout(reg32) sum[1], inout(reg32) sum[2], inout(reg32) sum[3],
        in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
        in(reg32) b[0], in(reg32) b[1], in(reg32) b[2], in(reg32) b[3], in(reg32) indices, const PAIR,
        options(nomem, nostack)
    );
}

macro_rules! pure_instruction {
    ($(#[$doc:meta])* $name:ident($($input:ident: $type:ty),*) -> $output:ty = $ptx:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name($($input: $type),*) -> $output {
            let result;
            // SAFETY: the instruction touches only its own registers.
            unsafe { asm!($ptx, out(reg32) result, $(in(reg32) $input,)* options(pure, nomem, nostack)) };
            result
        }
    };
}

pure_instruction!(pack_bf16(low: f32, high: f32) -> u32 = "cvt.rn.bf16x2.f32 {0}, {2}, {1};");
pure_instruction!(min_bf16x2(a: u32, b: u32) -> u32 = "min.bf16x2 {}, {}, {};");
pure_instruction!(max_bf16x2(a: u32, b: u32) -> u32 = "max.bf16x2 {}, {}, {};");
pure_instruction!(pack_f16(low: f32, high: f32) -> u32 = "cvt.rn.f16x2.f32 {0}, {2}, {1};");
pure_instruction!(
    /// `a * b + c` on pairs of bf16, rounded once.
    fma_bf16x2(a: u32, b: u32, c: u32) -> u32 = "fma.rn.bf16x2 {}, {}, {}, {};"
);
pure_instruction!(
    /// `prmt`: each of the four lowest nibbles of `places` picks a byte of the two words by its three low bits. Its
    /// fourth bit fills the byte with its sign.
    permute(low: u32, high: u32, places: u32) -> u32 = "prmt.b32 {}, {}, {}, {};"
);
pure_instruction!(
    /// The low half of `bits` in both halves, in a form that the assembler folds into the instruction that reads it.
    both_halves(bits: u32) -> u32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; mov.b32 {0}, {{l, l}}; }}"
);
pure_instruction!(
    /// `sum + term` if `a` is above `b`, and else `sum`. NaN is above every number, and not above itself.
    add_if_above(sum: u32, term: u32, a: f32, b: f32) -> u32 = "{{ .reg .pred p; .reg .b32 s; setp.num.f32 p, {4}, {4};
        setp.gtu.and.f32 p, {3}, {4}, p; mov.b32 s, {1}; @p add.u32 s, s, {2}; mov.b32 {0}, s; }}"
);
pure_instruction!(
    /// A constant that the assembler does not know, and so keeps in a register instead of moving it into one for each
    /// use. It is joined with two masks' common bits, of which there are none.
    in_register(constant: u32) -> u32 =
        "{{ .reg .b32 a, b; mov.u32 a, %lanemask_eq; mov.u32 b, %lanemask_lt; lop3.b32 {}, a, b, {}, 0xea; }}"
);
pure_instruction!(
    /// Widens the low half of `bits`.
    widen_f16(bits: u32) -> f32 = "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {1}; cvt.f32.f16 {0}, l; }}"
);
pure_instruction!(
    /// 2^x to 2 ulp, by the special function unit. Not for kernels that promise equal bits.
    fast_exp2(x: f32) -> f32 = "ex2.approx.ftz.f32 {}, {};"
);

pure_instruction!(
    /// 1/x to 1 ulp, by the special function unit. Not for kernels that promise equal bits.
    fast_reciprocal(x: f32) -> f32 = "rcp.approx.ftz.f32 {}, {};"
);

/// `selp`, hidden from the compiler, which would turn a choice among an array's elements into an index
/// into local memory.
#[inline(always)]
pub fn select(condition: bool, yes: f32, no: f32) -> f32 {
    pure_instruction!(
        choose(flag: u32, yes: f32, no: f32) -> f32 = "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; selp.f32 {0}, {2}, {3}, p; }}"
    );
    choose(condition.into(), yes, no)
}
