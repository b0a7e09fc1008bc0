//! Indices beyond 32 bits. Needs 19 GiB on the device.

use tb_kernels::Nm;
use tb_kernels::ops::*;
use tb_prune_host::internals::reference::Reference;
use tb_prune_host::internals::{Arena, DType, Engine, Host, Matrix, View};

use crate::support::{put, random};

const SAMPLE: u64 = 4096;

/// Runs the six kernels over `count` elements, and returns their results around each start.
fn results(engine: &mut Engine, count: u64, starts: [u64; 3]) -> Vec<Vec<u8>> {
    let mut arena = Arena::default();
    let [weights, other] = [(); 2].map(|()| arena.matrix(DType::Bf16, 1, count));
    let (quads, octets) = (arena.matrix(DType::U8, 1, count / 4), arena.matrix(DType::U8, 1, count / 8));
    engine.reserve(&arena).unwrap();
    let sample = |matrix: Matrix, start: u64| {
        matrix.cols_in(start / (count / matrix.cols)..(start + SAMPLE) / (count / matrix.cols))
    };
    engine.run(Fill { out: weights, value: 1.0 }).unwrap();
    for (seed, start) in (0..).zip(starts) {
        put(engine, sample(weights, start), &random(seed, SAMPLE));
    }
    let pattern = Nm { n: 3, m: 8 };
    let steps: [(tb_prune_host::internals::Op, Matrix); 7] = [
        (FisherDiagonal { gradients: weights, fisher: other }.into(), other),
        (FisherAccumulate { gradients: weights, fisher: other, alpha: 0.25, decay: 0.5 }.into(), other),
        (NmMask24 { scores: other, mask: quads }.into(), quads),
        (
            EhapImportance {
                weights,
                fisher: Matrix::ABSENT,
                scores: other,
                damping: 0.0,
                divisor: EhapImportance::UNDIVIDED,
            }
            .into(),
            other,
        ),
        (NmMaskGeneric { scores: weights, mask: octets, pattern }.into(), octets),
        (ApplyMask { weights, mask: quads, pattern: Nm::TWO_OF_FOUR }.into(), weights),
        (ApplyMask { weights: other, mask: octets, pattern }.into(), other),
    ];
    let step = |(op, out)| {
        engine.run(op).unwrap();
        starts.map(|start| engine.fetch(sample(out, start)).unwrap())
    };
    steps.into_iter().flat_map(step).collect()
}

pub fn six_kernels_index_in_64_bits(engine: &mut Engine) {
    let count = (1 << 32) + 3 * SAMPLE;
    let found = results(engine, count, [0, (1 << 32) - SAMPLE / 2, count - SAMPLE]);
    let wanted = results(&mut Engine::new(Host::new(Reference)), 3 * SAMPLE, [0, SAMPLE, 2 * SAMPLE]);
    assert_eq!(found.iter().zip(&wanted).position(|(found, wanted)| found != wanted), None);
}
