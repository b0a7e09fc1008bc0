//! Instruction sets, chosen at run time.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use crate::types::CpuTier;

/// What everything but a bf16 product is computed with.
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

/// Instructions that this CPU has, or that are modelled in software: there is no other way to get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tier {
    name: CpuTier,
    instructions: Instructions,
    is_modelled: bool,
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
            CpuTier::Amx => Self::find(CpuTier::Avx512).filter(|_| super::amx::is_permitted())?.instructions,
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
        Some(Self { name, instructions, is_modelled: false })
    }

    /// The same tier on any CPU, with its bf16 instructions in software, for tests.
    pub fn modelled(name: CpuTier) -> Self {
        Self { name, is_modelled: true, ..Self::best() }
    }

    /// The tiers that may be chosen for this CPU without being named, the fastest first.
    pub fn usual() -> impl Iterator<Item = Self> {
        let is_usual = |name: &CpuTier| *name != CpuTier::Amx && !(*name == CpuTier::Avx512Bf16 && is_intel());
        Self::LADDER.into_iter().filter(is_usual).filter_map(Self::find)
    }

    /// The fastest of those.
    pub fn best() -> Self {
        Self::usual().next().expect("every CPU has the scalar tier")
    }

    pub(super) fn name(self) -> CpuTier {
        self.name
    }

    pub(super) fn is_modelled(self) -> bool {
        self.is_modelled
    }

    pub(super) fn instructions(self) -> Instructions {
        self.instructions
    }

    /// Runs `work` compiled for this tier. Mark it, and what it calls, `inline(always)`.
    #[inline(always)]
    pub(super) fn run(self, work: impl FnOnce()) {
        match self.instructions {
            // SAFETY: a `Tier` exists only if the CPU has its instructions.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => unsafe { with_avx512(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => unsafe { with_avx2(work) },
            _ => work(),
        }
    }

    /// Likewise runs tasks `0..count`, on all threads. They start in order, so the longest should come first.
    ///
    /// `cost` is a task's size in elements: threads take tasks in runs that repay the handing over.
    #[inline(always)]
    pub(super) fn for_each(self, count: u64, cost: u64, task: impl Fn(u64) + Sync) {
        let (run, next) = ((1 << 14) / cost.clamp(1, 1 << 14), AtomicU64::new(0));
        // From one queue, because rayon's own shares are too coarse for cores of unequal speed.
        let threads = rayon::current_num_threads().min(count.div_ceil(run) as usize);
        (0..threads).into_par_iter().with_max_len(1).for_each(|_| {
            self.run(
                #[inline(always)]
                || {
                    loop {
                        let first = next.fetch_add(run, Ordering::Relaxed);
                        if first >= count {
                            return;
                        }
                        for index in first..count.min(first + run) {
                            task(index);
                        }
                    }
                },
            );
        });
    }
}

/// Intel's `vdpbf16ps` is slower than the two FMAs that it stands for.
fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx2,fma,f16c")]
fn with_avx512(work: impl FnOnce()) {
    work();
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2(work: impl FnOnce()) {
    work();
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.name, if self.is_modelled { "-model" } else { "" })
    }
}
