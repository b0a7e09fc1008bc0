//! Reductions that add in the same order on every tier.

use super::array::array_of;

/// Reduces 32 lanes as a tree, at distances 16, 8, 4, 2 and 1.
#[inline(always)]
pub fn reduce_lanes(mut lanes: [f32; 32], join: impl Fn(f32, f32) -> f32) -> f32 {
    // Without this, the compiler would narrow the vectors of the loop that made the lanes.
    std::hint::black_box(&mut lanes);
    let sixteen: [f32; 16] = array_of(|lane| join(lanes[lane], lanes[lane + 16]));
    let eight: [f32; 8] = array_of(|lane| join(sixteen[lane], sixteen[lane + 8]));
    let [a, b, c, d] = array_of(|lane| join(eight[lane], eight[lane + 4]));
    join(join(a, c), join(b, d))
}

/// Reduces a slice in 32 lanes, then across the lanes, and then with the values that remain.
#[inline(always)]
pub fn reduce(values: &[f32], start: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((chunks, rest), mut lanes) = (values.as_chunks::<32>(), [start; 32]);
    for chunk in chunks {
        (0..32).for_each(|lane| lanes[lane] = join(lanes[lane], chunk[lane]));
    }
    rest.iter().copied().fold(reduce_lanes(lanes, &join), &join)
}
