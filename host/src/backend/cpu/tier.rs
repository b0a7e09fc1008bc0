//! Instruction sets, chosen at run time.

use std::fmt;

use rayon::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// An instruction set that this CPU has: there is no other way to get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tier(Instructions);

impl Tier {
    /// The name of every tier, on any CPU.
    pub const NAMES: &[&str] = &["avx512", "avx2", "portable"];

    /// This CPU's tiers, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut tiers = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq");
            tiers.extend(avx512.then_some(Self(Instructions::Avx512)));
            tiers.extend(avx2.then_some(Self(Instructions::Avx2)));
        }
        tiers.push(Self(Instructions::Portable));
        tiers
    }

    /// The fastest.
    pub fn best() -> Self {
        Self::available()[0]
    }

    pub(super) fn instructions(self) -> Instructions {
        self.0
    }

    /// Runs tasks `0..count` on all threads, compiled for this tier. Mark `task`, and what it calls, `inline(always)`.
    ///
    /// `cost` is a task's size in elements: threads take tasks in runs that repay the handing over.
    #[inline(always)]
    pub(super) fn for_each(self, count: u64, cost: u64, task: impl Fn(u64) + Sync) {
        let run = (1 << 14) / cost.clamp(1, 1 << 14);
        (0..count.div_ceil(run) as usize).into_par_iter().for_each(|index| {
            let tasks = index as u64 * run..count.min((index as u64 + 1) * run);
            match self.0 {
                // SAFETY: a `Tier` exists only if the CPU has its instructions.
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 => unsafe { with_avx512(tasks, &task) },
                // SAFETY: as above.
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx2 => unsafe { with_avx2(tasks, &task) },
                Instructions::Portable => tasks.for_each(&task),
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
        formatter.pad(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "avx2",
            Instructions::Portable => "portable",
        })
    }
}
