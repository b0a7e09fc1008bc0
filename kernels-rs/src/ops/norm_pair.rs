use super::Norm;
use crate::matrix::Matrix;
use crate::{PerRow, RowReducer};

/// Two norms in place in one launch, such as those of a step's queries and keys.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormPair([Norm; 2]);

per_row_entry!(norm_pair: NormPair);

impl NormPair {
    /// Both as one kernel, if each is its own input, and they differ only in that and in their gains.
    pub fn new(first: Norm, second: Norm) -> Option<Self> {
        let is_plain = |own: &Norm| ![own.input, own.bias, own.normalized, own.scales].iter().any(Matrix::is_present);
        let rest = |own: &Norm| (own.epsilon, own.offset, own.centers);
        (is_plain(&first) && is_plain(&second) && rest(&first) == rest(&second)).then_some(Self([first, second]))
    }
}

impl PerRow for NormPair {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.0[0].extent().0 + self.0[1].extent().0, self.0[0].gain.cols.max(self.0[1].gain.cols))
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, index: u64) {
        let ([first, second], absent) = (self.0, Matrix::ABSENT);
        let plain = Norm { input: absent, bias: absent, normalized: absent, scales: absent, ..first };
        match index.checked_sub(first.extent().0) {
            None => plain.row::<T>(index),
            Some(index) => Norm { gain: second.gain, out: second.out, ..plain }.row::<T>(index),
        }
    }
}
