//! Arrays that are built inside vector code.

/// As [`std::array::from_fn`]. That one's helpers may land in another codegen unit, where they are neither inlined nor
/// compiled with the caller's target features.
#[inline(always)]
pub fn array_of<T: Copy, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let (mut array, mut index) = ([element(0); N], 1);
    while index < N {
        array[index] = element(index);
        index += 1;
    }
    array
}
