//! Plans and launches Hopper's attention kernels.

use tb_kernels::ops::{
    Attention, AttentionBackward, AttentionPlan, AttentionWgmma, BackwardWgmma, FOR_KEYS, FOR_QUERIES, FOR_VALUES,
};

use super::Cuda;
use super::driver::tensor_map;
use crate::types::Result;

impl Cuda {
    /// # Safety
    ///
    /// The operation meets its contract, [`AttentionPlan`] supports it, and the build is Hopper's.
    pub(super) unsafe fn attention(&self, op: &Attention) -> Result<()> {
        let plan = AttentionPlan::new(op, self.multiprocessors, tensor_map);
        // SAFETY: the caller's contract, and the kernel is the one for these heads.
        unsafe {
            match op.head_dim {
                64 => self.launch_planned(plan.map(AttentionWgmma::<1>)),
                128 => self.launch_planned(plan.map(AttentionWgmma::<2>)),
                _ => self.launch_planned(plan.map(AttentionWgmma::<4>)),
            }
        }
    }

    /// # Safety
    ///
    /// The operation meets its contract, it [suits](AttentionBackward::suits_wgmma) these kernels, and the build is
    /// Hopper's.
    pub(super) unsafe fn attention_backward(&self, op: &AttentionBackward) -> Result<()> {
        macro_rules! passes {
            ($panels:literal: $($pass:expr),*) => {{
                // SAFETY: the caller's contract. The kernels are those for these heads, and the first writes the deltas.
                $(unsafe {
                    self.launch_planned(BackwardWgmma::<$panels, { $pass }>::new(op, self.multiprocessors, tensor_map))
                }?;)*
                Ok(())
            }};
        }
        match op.head_dim {
            64 => passes!(1: FOR_QUERIES, FOR_KEYS | FOR_VALUES),
            128 => passes!(2: FOR_QUERIES, FOR_KEYS | FOR_VALUES),
            _ => passes!(4: FOR_QUERIES, FOR_KEYS, FOR_VALUES),
        }
    }
}
