//! Moving numbers to and from a device.

use half::bf16;
use tb_prune_host::internals::{DType, Engine, Matrix};

/// Values around 1 in size that bf16 holds exactly.
pub fn random(seed: u64, count: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| bf16::from_f32(2.0 * (rng.f32() + rng.f32() - 1.0)).to_f32()).collect()
}

pub fn put(engine: &Engine, matrix: Matrix, values: &[f32]) {
    match matrix.dtype {
        DType::Bf16 => {
            engine.upload(matrix, &values.iter().map(|&value| bf16::from_f32(value).to_bits()).collect::<Vec<_>>())
        }
        _ => engine.upload(matrix, values),
    }
    .unwrap();
}

pub fn get(engine: &Engine, matrix: Matrix) -> Vec<f32> {
    match matrix.dtype {
        DType::Bf16 => engine.fetch(matrix).unwrap().into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect(),
        _ => engine.fetch(matrix).unwrap(),
    }
}
