//! Instruction sets, chosen at run time.

use std::fmt;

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
    /// All tiers, the fastest first.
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

    /// This CPU's tiers but AMX, the fastest first.
    pub fn usual() -> impl Iterator<Item = Self> {
        Self::LADDER[1..].iter().copied().filter_map(Self::find)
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

    /// Runs tasks `0..count` on all threads, compiled for this tier. Mark `task`, and what it calls, `inline(always)`.
    ///
    /// `cost` is a task's size in elements: threads take tasks in runs that repay the handing over.
    #[inline(always)]
    pub(super) fn for_each(self, count: u64, cost: u64, task: impl Fn(u64) + Sync) {
        let run = (1 << 14) / cost.clamp(1, 1 << 14);
        (0..count.div_ceil(run) as usize).into_par_iter().for_each(|index| {
            let tasks = index as u64 * run..count.min((index as u64 + 1) * run);
            match self.instructions {
                // SAFETY: a `Tier` exists only if the CPU has its instructions.
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 => unsafe { with_avx512(tasks, &task) },
                // SAFETY: as above.
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx2 => unsafe { with_avx2(tasks, &task) },
                _ => tasks.for_each(&task),
            }
        });
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx2,fma,f16c")]
fn with_avx512(tasks: std::ops::Range<u64>, task: &impl Fn(u64)) {
    for index in tasks {
        task(index);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2(tasks: std::ops::Range<u64>, task: &impl Fn(u64)) {
    for index in tasks {
        task(index);
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.name, if self.is_modelled { "-model" } else { "" })
    }
}
