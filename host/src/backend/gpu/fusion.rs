//! Launches a list of operations with fewer kernels: a GEMV takes in the small operations before and after it, a
//! GEMM the activation after it, and some small ones join each other.
//!
//! It still writes all that is read later, with the same bits. So a model lists plain operations, whatever runs them.

use tb_kernels::Fusion;
use tb_kernels::ops::{AnyLinear, DispatchToken, NormPair, RopeAndStore};

use super::{Launcher, execute};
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
            Op::SortSlots(_) => &["choices", "weights"],
            Op::GatherRows(_) => &["picks"],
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
        let longer = ops.get(count).filter(|op| op.name() == name).and_then(|op| match *op {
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

/// Launches the first operations of a list as one kernel, if there is one for them, and gives their number.
///
/// # Safety
///
/// The contract of [`execute_all`] holds.
unsafe fn launch_together(gpu: &impl Launcher, ops: &[Op]) -> Option<(Result<()>, usize)> {
    let first = |count: usize| are_independent(&ops[..count]).then_some(count);
    // SAFETY: the caller guarantees the contracts, and the overlaps between the operations are checked first.
    let (count, launched) = unsafe {
        match *ops {
            [Op::Rope(rope), Op::KvCacheStore(store), ..] => (first(2)?, gpu.launch(&RopeAndStore::new(rope, store)?)),
            [Op::Gemm(gemm), Op::Activate(activate), ..] => (first(2)?, gpu.launch_gated(&gemm, &activate)?),
            [Op::Norm(queries), Op::Norm(keys), ..] => (first(2)?, gpu.launch(&NormPair::new(queries, keys)?)),
            [Op::Route(route), Op::SortSlots(sort), Op::GatherRows(gather), ..] => {
                (first(3)?, gpu.launch(&DispatchToken::new(route, sort, gather)?))
            }
            _ => return None,
        }
    };
    Some((launched, count))
}

/// Launches the kernels that compute a list of operations.
///
/// # Safety
///
/// Each operation meets its contract, its matrices lie in the arena, and none that it writes overlaps another.
pub(in crate::backend) unsafe fn execute_all(gpu: &impl Launcher, mut ops: &[Op]) -> Result<()> {
    while let Some(first) = ops.first() {
        let count = gpu.timed(ops, || {
            // SAFETY: the caller guarantees the contracts, and the overlaps between fused operations were checked.
            let (launched, count) = unsafe {
                fused(ops)
                    .and_then(|(layer, fusion, count)| Some((gpu.launch_gemv(&layer, fusion)?, count)))
                    .or_else(|| launch_together(gpu, ops))
                    .unwrap_or_else(|| (execute(gpu, first), 1))
            };
            launched.map(|()| count)
        })?;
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

#[cfg(test)]
mod tests {
    use tb_kernels::Activation;
    use tb_kernels::ops::{Activate, KvCacheStore, Linear, Norm, Rope};

    use super::*;
    use crate::device::{Arena, View};
    use crate::types::DType::{Bf16, F32, U32};

    /// A norm of one token of 64 inputs, and a layer of 64 features.
    fn normed_layer(arena: &mut Arena) -> (Norm, Linear) {
        let ([input, gain], [bias, normalized, scales]) =
            ([(); 2].map(|()| arena.matrix(F32, 1, 64)), [Matrix::ABSENT; 3]);
        let ([normed, out], weights) = ([(); 2].map(|()| arena.matrix(Bf16, 1, 64)), arena.matrix(Bf16, 64, 64));
        (
            Norm { input, gain, bias, out: normed, normalized, scales, epsilon: 0.0, offset: 0.0, centers: false },
            Linear { input: normed, weights, indices: Matrix::ABSENT, out, accumulate: false },
        )
    }

    #[test]
    fn a_gemv_takes_in_its_neighbours_unless_they_would_race() {
        let arena = &mut Arena::default();
        let ((norm, layer), positions) = (normed_layer(arena), arena.matrix(U32, 1, 1));
        let (heads, angles, cache) = (layer.out.cols_in(0..48), arena.matrix(F32, 4, 16), arena.matrix(Bf16, 4, 32));
        let rope = Rope { heads, angles, positions, head_dim: 16, inverse: false };
        let store = KvCacheStore { source: layer.out.cols_in(32..64), slots: positions, cache };
        let [gate, up] = [0..32, 32..64].map(|cols| layer.out.cols_in(cols));
        let activate =
            Activate { gate, up, out: arena.matrix(Bf16, 1, 32), function: Activation::Silu, is_last_reader: false };
        let count = |ops: &[Op]| fused(ops).map(|(.., count)| count);
        assert_eq!(count(&[norm.into(), layer.into(), rope.into(), store.into(), norm.into()]), Some(4));
        assert_eq!(count(&[norm.into(), layer.into(), activate.into(), layer.into()]), Some(3));
        assert!(RopeAndStore::new(rope, store).is_some() && are_independent(&[rope.into(), store.into()]));
        assert!(!are_independent(&[rope.into(), KvCacheStore { cache: heads.cols_in(0..32), ..store }.into()]));
        assert_eq!(count(&[layer.into(), Rope { head_dim: 24, ..rope }.into(), store.into()]), Some(1));
        assert_eq!(count(&[norm.into(), Linear { out: norm.input, accumulate: true, ..layer }.into()]), None);
        assert_eq!(count(&[layer.into(), Activate { out: layer.input.cols_in(0..32), ..activate }.into()]), None);
    }

    #[cfg(feature = "cuda")]
    #[test]
    fn a_list_that_writes_weights_is_found_out() {
        use tb_kernels::ops::Compress;

        use crate::types::DType::U16;

        let arena = &mut Arena::default();
        let ((norm, layer), dense) = (normed_layer(arena), arena.matrix(Bf16, 64, 128));
        let compress = Compress { dense, values: layer.weights, indices: arena.matrix(U16, 64, 8) };
        assert!(keeps_its_weights(&[norm.into(), layer.into()]));
        assert!(!keeps_its_weights(&[compress.into(), norm.into(), layer.into()]));
    }
}
