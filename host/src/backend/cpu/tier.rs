//! Instruction sets, chosen at run time.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use crate::types::CpuTier;

/// The vector instructions that everything but a bf16 GEMM is computed with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Scalar,
}

/// An instruction set that this CPU has, or whose bf16 instructions are emulated. No constructor gives any other, so
/// unsafe code may rely on a `Tier` as proof of its instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tier {
    name: CpuTier,
    instructions: Instructions,
    is_emulated: bool,
}

impl Tier {
    /// All tiers, the most preferred first.
    pub const LADDER: [CpuTier; 6] =
        [CpuTier::Amx, CpuTier::Avx512Bf16, CpuTier::Avx512, CpuTier::Avx2, CpuTier::Neon, CpuTier::Scalar];

    /// The tier, if this CPU has it.
    pub fn find(name: CpuTier) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        use std::is_x86_feature_detected as has;
        let instructions = match name {
            #[cfg(target_arch = "x86_64")]
            CpuTier::Amx => Self::find(CpuTier::Avx512).filter(|_| is_amx_permitted())?.instructions,
            #[cfg(target_arch = "x86_64")]
            CpuTier::Avx512Bf16 if has!("avx512bf16") => Self::find(CpuTier::Avx512)?.instructions,
            #[cfg(target_arch = "x86_64")]
            CpuTier::Avx512 if has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq") => {
                Self::find(CpuTier::Avx2).map(|_| Instructions::Avx512)?
            }
            #[cfg(target_arch = "x86_64")]
            CpuTier::Avx2 if has!("avx2") && has!("fma") && has!("f16c") => Instructions::Avx2,
            #[cfg(target_arch = "aarch64")]
            CpuTier::Neon => Instructions::Neon,
            CpuTier::Scalar => Instructions::Scalar,
            _ => return None,
        };
        Some(Self { name, instructions, is_emulated: false })
    }

    /// A tier that runs on any CPU, with its bf16 instructions in software, for tests.
    pub fn emulated(name: CpuTier) -> Self {
        Self { name, is_emulated: true, ..Self::best() }
    }

    /// The tiers that may be chosen for this CPU without being named, the fastest first.
    pub fn usual() -> impl Iterator<Item = Self> {
        let is_usual = |name: &CpuTier| *name != CpuTier::Amx && !(*name == CpuTier::Avx512Bf16 && is_intel());
        Self::LADDER.into_iter().filter(is_usual).filter_map(Self::find)
    }

    /// The fastest tier that may be chosen without being named.
    pub fn best() -> Self {
        Self::usual().next().expect("every CPU has the scalar tier")
    }

    /// The name that `--device` knows it by.
    pub fn name(self) -> CpuTier {
        self.name
    }

    pub(super) fn is_emulated(self) -> bool {
        self.is_emulated
    }

    pub(super) fn instructions(self) -> Instructions {
        self.instructions
    }

    /// Runs `work` compiled with this tier's target features. Mark it and all that it calls `inline(always)`, because
    /// only inlined code gets those features.
    #[inline(always)]
    pub(super) fn run(self, work: impl FnOnce()) {
        match self.instructions {
            // SAFETY: a `Tier` exists only if the CPU has its instructions.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => unsafe { with_avx512(work) },
            // SAFETY: a `Tier` exists only if the CPU has its instructions.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => unsafe { with_avx2(work) },
            _ => work(),
        }
    }

    /// Runs tasks `0..count` on all threads, compiled with this tier's target features. They start in order, so the
    /// longest should come first.
    ///
    /// `cost` is a task's size in elements: threads take small tasks in batches, to repay the atomic operation.
    #[inline(always)]
    pub(super) fn for_each(self, count: u64, cost: u64, task: impl Fn(u64) + Sync) {
        let (batch, next) = ((1 << 14) / cost.clamp(1, 1 << 14), AtomicU64::new(0));
        // All threads take from one queue, because rayon's own splitting is too coarse for cores of unequal speed.
        let threads = rayon::current_num_threads().min(count.div_ceil(batch) as usize);
        (0..threads).into_par_iter().with_max_len(1).for_each(|_| {
            self.run(
                #[inline(always)]
                || {
                    loop {
                        let first = next.fetch_add(batch, Ordering::Relaxed);
                        if first >= count {
                            return;
                        }
                        for index in first..count.min(first + batch) {
                            task(index);
                        }
                    }
                },
            );
        });
    }
}

/// Whether the CPU has AMX-BF16, and Linux lets this process use its tile registers.
#[cfg(target_arch = "x86_64")]
fn is_amx_permitted() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const ARCH_PRCTL: i64 = 158;
    const REQUEST_PERMISSION: u64 = 0x1023;
    const TILE_DATA: u64 = 18;
    if !cfg!(target_os = "linux") || std::arch::x86_64::__cpuid_count(7, 0).edx & AMX_BF16_AND_TILE != AMX_BF16_AND_TILE
    {
        return false;
    }
    let status: i64;
    // SAFETY: this call only asks for a permission, and the registers are those of Linux's convention.
    unsafe {
        std::arch::asm!(
            "syscall", inlateout("rax") ARCH_PRCTL => status, in("rdi") REQUEST_PERMISSION, in("rsi") TILE_DATA,
            lateout("rcx") _, lateout("r11") _, options(nostack)
        );
    }
    status == 0
}

/// Intel's `vdpbf16ps` is slower than the two FMAs that it stands for.
fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// # Safety
///
/// The CPU has the target features that are enabled here.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx2,fma,f16c")]
fn with_avx512(work: impl FnOnce()) {
    work();
}

/// # Safety
///
/// The CPU has the target features that are enabled here.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2(work: impl FnOnce()) {
    work();
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.name, if self.is_emulated { "-emulated" } else { "" })
    }
}
