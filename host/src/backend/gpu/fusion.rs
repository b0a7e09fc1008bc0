//! Launches a list of operations with fewer kernels: a GEMV takes in the small operations before and after it.
//!
//! It still writes all that they write, with the same bits. So a model lists plain operations, whatever runs them.

use tb_kernels::Fusion;
use tb_kernels::ops::AnyLinear;

use super::{Launcher, execute, linear};
use crate::device::{Access, Op, overlap};
use crate::types::{Matrix, Result};

fn as_linear(op: &Op) -> Option<AnyLinear> {
    match *op {
        Op::Linear(op) => Some(op.into()),
        Op::QuantizedLinear(op) => Some(op.into()),
        _ => None,
    }
}

/// Whether these operations share no memory that one of them writes, beyond what each hands to the next. In one kernel,
/// a block may be at the last of them while another is at the first.
fn are_independent(ops: &[Op]) -> bool {
    let mut all: Vec<(Matrix, Access)> = Vec::new();
    for (index, mut op) in ops.iter().copied().enumerate() {
        let received: &[&str] = match op {
            _ if index == 0 => &[],
            Op::AddBias(_) => &["out"],
            _ => &["input", "gate", "up", "heads", "source"],
        };
        op.for_each_matrix(|name, matrix, access| all.extend((!received.contains(&name)).then_some((*matrix, access))));
    }
    let pairs = all.iter().enumerate().flat_map(|(index, a)| all[..index].iter().map(move |b| (a, b)));
    pairs.filter(|(a, b)| a.1 == Access::Write || b.1 == Access::Write).all(|(a, b)| !overlap(&a.0, &b.0))
}

/// The layer at the start of a list or after its first norm, with all that fuses into it, and their number.
fn fused(ops: &[Op]) -> Option<(AnyLinear, Fusion, usize)> {
    let mut count = 1 + usize::from(matches!(ops[0], Op::Norm(_)));
    let layer = as_linear(ops.get(count - 1)?)?;
    let (linear, mut fusion) = (&layer.linear, Fusion::NONE);
    if let Op::Norm(norm) = ops[0] {
        fusion = fusion.with_norm(linear, norm)?;
    }
    // The epilogue has this order.
    for name in ["AddBias", "Activate", "Rope", "KvCacheStore"] {
        let longer = ops
            .get(count)
            .filter(|op| op.name() == name && !std::env::var("K_DROP").is_ok_and(|own| own.contains(name)))
            .and_then(|op| match *op {
                Op::AddBias(op) => fusion.with_bias(linear, op),
                Op::Activate(op) => fusion.with_activation(linear, op),
                Op::Rope(op) => fusion.with_rope(linear, op),
                Op::KvCacheStore(op) => fusion.with_store(linear, op),
                _ => None,
            });
        if let Some(longer) = longer {
            (fusion, count) = (longer, count + 1);
        }
    }
    are_independent(&ops[..count]).then_some((layer, fusion, count))
}

/// Launches the kernels that compute a list of operations.
///
/// # Safety
///
/// Each operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
pub(in crate::backend) unsafe fn execute_all(gpu: &impl Launcher, mut ops: &[Op]) -> Result<()> {
    while let Some(first) = ops.first() {
        if std::env::var("K_DROP").is_ok_and(|own| own.split("+").any(|n| n == first.name())) {
            ops = &ops[1..];
            continue;
        }
        // SAFETY: the caller guarantees the contracts, and `fused` checked the overlaps between the operations.
        let (launched, count) = unsafe {
            fused(ops)
                .filter(|_| linear::knob("K_FUSE", 1) == 1)
                .and_then(|(layer, fusion, count)| Some((linear::gemv(gpu, &layer, fusion)?, count)))
                .unwrap_or_else(|| (execute(gpu, first), 1))
        };
        launched?;
        ops = &ops[count..];
    }
    Ok(())
}

/// Whether no operation of a list writes the weights of a layer in it. Only then may its kernels overlap, because
/// those of layers load their weights before they wait.
#[cfg(feature = "cuda")]
pub(in crate::backend) fn keeps_its_weights(ops: &[Op]) -> bool {
    let layers = ops.iter().filter_map(as_linear);
    let weights: Vec<_> = layers.flat_map(|op| [op.linear.weights, op.linear.indices, op.scales]).collect();
    let mut is_kept = true;
    for mut op in ops.iter().copied() {
        op.for_each_matrix(|_, matrix, access| {
            is_kept &= access == Access::Read || !weights.iter().any(|own| overlap(own, matrix));
        });
    }
    is_kept
}
