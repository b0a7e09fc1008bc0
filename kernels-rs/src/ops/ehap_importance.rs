use crate::PerItem;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// What removing each weight costs: `(w * w) * (F + damping)`, or `w * w` without F.
///
/// A score with F is then divided by `divisor[0] + divisor[1] * (w * w)`, unless that is [`Self::UNDIVIDED`].
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EhapImportance {
    /// 1 x n, any float.
    pub weights: Matrix,
    /// Optional: 1 x n, any float.
    pub fisher: Matrix,
    /// Output: 1 x n, any float.
    pub scores: Matrix,
    /// Added to F.
    pub damping: f32,
    /// The constant, and the factor of `w * w`, of what each score is divided by.
    pub divisor: [f32; 2],
}

impl EhapImportance {
    /// The divisor of the plain score.
    pub const UNDIVIDED: [f32; 2] = [1.0, 0.0];
}

per_item_entry!(ehap_importance: EhapImportance);

impl PerItem for EhapImportance {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        self.scores.chunks()
    }

    #[inline(always)]
    unsafe fn item(&self, _: u64, index: u64) {
        let col = index * CHUNK as u64;
        let weights = self.weights.load(0, col);
        let mut scores = chunk_of(|i| weights[i] * weights[i]);
        if self.fisher.is_present() {
            let fisher = self.fisher.load(0, col);
            scores = chunk_of(|i| scores[i] * (fisher[i] + self.damping));
            let [constant, factor] = self.divisor;
            if constant != 1.0 || factor != 0.0 {
                scores = chunk_of(|i| scores[i] / (constant + factor * (weights[i] * weights[i])));
            }
        }
        self.scores.store(0, col, scores);
    }
}
