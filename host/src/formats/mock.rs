//! tensorbit-core's mock tensor, from the same random numbers.

use rand_mt::Mt;

/// Returns the mock tensor's weights and their gradient.
pub fn mock_tensor(count: usize) -> (Vec<f32>, Vec<f32>) {
    let mut twister = Mt::new(42);
    let mut signed = move || 2.0 * (twister.next_u32() as f32 / 4_294_967_296.0).min(1f32.next_down()) - 1.0;
    // Marsaglia's polar method.
    let draws = std::iter::repeat_with(|| [signed(), signed()]).map(|[x, y]| (x, y, x * x + y * y));
    let pair = |(x, y, square): (f32, f32, f32)| {
        let stretch = (-2.0 * square.ln() / square).sqrt();
        (y * stretch * 0.5, x * stretch * 0.5 * 0.1)
    };
    draws.filter(|&(.., square)| square > 0.0 && square <= 1.0).map(pair).take(count).unzip()
}
