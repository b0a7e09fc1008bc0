//! Inputs and comparisons that the tests share.

use tb_prune_host::{Real, Tensor};

/// Values around 1 in size that f32 holds exactly.
pub fn random(seed: u64, count: usize) -> Vec<f64> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| f64::from(2.0 * (rng.f32() + rng.f32() - 1.0))).collect()
}

pub fn row<T: Real>(values: &[T]) -> Tensor<T> {
    Tensor::new(&[values.len()], values.to_vec()).unwrap()
}

#[track_caller]
pub fn assert_close(found: &[f64], wanted: &[f64], tolerance: f64) {
    assert_eq!(found.len(), wanted.len());
    let wrong = found.iter().zip(wanted).position(|(a, b)| (a - b).abs() > tolerance || a.is_nan());
    assert_eq!(wrong.map(|at| (at, found[at], wanted[at])), None);
}
