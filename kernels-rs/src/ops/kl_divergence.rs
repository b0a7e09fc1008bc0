use crate::intrinsics::fma;
use crate::math::{exp, ln};
use crate::matrix::{DType, Matrix, chunk_of};
use crate::reduce::add_inside;
use crate::{PerRow, RowReducer};

/// The Kullback-Leibler divergence of a student's token distribution from its teacher's.
///
/// With `s` and `t` the logits less their rows' largest, sum `exp(s)`, `exp(t)` and `fma(exp(t), t - s, sum)` in the
/// order of [`SLOTS`](crate::SLOTS) to `S`, `T` and `C`. The divergence is `C / T + (ln S - ln T)`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct KlDivergence {
    /// tokens x vocabulary, f32.
    pub student: Matrix,
    /// The same shape, f32.
    pub teacher: Matrix,
    /// Output: tokens x 2, f32. The divergence, and 1 if both favour the same token, else 0.
    pub results: Matrix,
    /// Optional output: the shape of the logits, bf16. `exp(s) * (1 / S) - exp(t) * (1 / T)`.
    pub gradient: Matrix,
}

per_row_entry!(kl_divergence: KlDivergence);

impl PerRow for KlDivergence {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.student.rows, self.student.cols)
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, row: u64) {
        let (student, teacher) = (self.student.known(DType::F32), self.teacher.known(DType::F32));
        let (student_max, student_choice) = T::argmax(student.cols, |col| student.load(row, col));
        let (teacher_max, teacher_choice) = T::argmax(student.cols, |col| teacher.load(row, col));
        let [student_sum, teacher_sum, cross] = T::sum(student.cols, |col, [students, teachers, crosses]| {
            let (s, t) = (student.load(row, col), teacher.load(row, col));
            let (s, t) = (chunk_of(|i| s[i] - student_max), chunk_of(|i| t[i] - teacher_max));
            let weights = chunk_of(|i| exp(t[i]));
            add_inside(&student, col, students, |i, sum| sum + exp(s[i]));
            add_inside(&student, col, teachers, |i, sum| sum + weights[i]);
            add_inside(&student, col, crosses, |i, sum| fma(weights[i], t[i] - s[i], sum));
        });
        if T::is_leader() {
            let results = self.results.known(DType::F32);
            results.set(row, 0, cross / teacher_sum + (ln(student_sum) - ln(teacher_sum)));
            results.set(row, 1, f32::from(student_choice == teacher_choice));
        }
        let (student_share, teacher_share) = (student_sum.recip(), teacher_sum.recip());
        T::for_chunks(self.gradient.cols, |col| {
            let (s, t) = (student.load(row, col), teacher.load(row, col));
            let gradient =
                chunk_of(|i| exp(s[i] - student_max) * student_share - exp(t[i] - teacher_max) * teacher_share);
            self.gradient.known(DType::Bf16).store(row, col, gradient);
        });
    }
}
