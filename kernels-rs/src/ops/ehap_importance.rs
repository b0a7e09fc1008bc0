use crate::PerItem;
use crate::matrix::{CHUNK, Matrix, chunk_of};

/// What removing each weight costs: `(w * w) * (F + damping)`, or `w * w` without F.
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
        }
        self.scores.store(0, col, scores);
    }
}
