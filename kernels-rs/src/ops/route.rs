use crate::math::{exp, sigmoid};
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::reduce::add_inside;
use crate::{PerRow, RowReducer};

/// How a router turns logits into weights.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// The routed experts. A logit after theirs is that of a shared expert's gate.
    pub experts: u32,
    /// The experts of a token. A choice after those is the shared expert.
    pub top_k: u32,
    /// Whether a score is the logit's sigmoid. Otherwise it is `exp(logit - that of the first choice)`.
    pub is_sigmoid: bool,
    /// Whether scores are divided by the sum of the chosen ones. Otherwise sigmoids stay, and the others are divided by the
    /// sum of all.
    pub normalizes: bool,
    /// Multiplies the routed experts' weights.
    pub scale: f32,
}

/// Chooses each token's experts, from the highest key down, and weights them. Ties go to the lower index.
///
/// A key is the logit, or its sigmoid plus the bias. With groups, only the experts of the highest ones count. If no key
/// above -∞ is left, expert 0 is chosen. A weight is `score * (scale / total)`, where the total of the chosen starts at
/// 1e-20 and takes them in turn, and that of all has the order of [`SLOTS`](crate::SLOTS). A shared expert has the number
/// after the last routed one's, and its gate's sigmoid or else 1 as its weight.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// tokens x experts, or one more, f32.
    pub logits: Matrix,
    /// For sigmoids: 1 x experts, f32.
    pub bias: Matrix,
    /// Optional: tokens x groups, f32, from [`ScoreGroups`](super::ScoreGroups).
    pub groups: Matrix,
    /// Output: tokens x top_k, or one more, u32.
    pub choices: Matrix,
    /// Output: the same shape, f32.
    pub weights: Matrix,
    /// The arithmetic.
    pub router: Router,
    /// The groups that count.
    pub top_groups: u32,
}

per_row_entry!(route: Route);

/// A key and its column.
type Rank = (f32, u32);

/// What all keys come after, but for +∞.
const TOP: Rank = (f32::INFINITY, u32::MAX);

#[inline(always)]
fn comes_after((key, col): Rank, (other, other_col): Rank) -> bool {
    (key < other) | ((key == other) & (col > other_col))
}

/// The highest of a row's keys that comes after the last one.
///
/// # Safety
///
/// All threads of the row call it.
#[inline(always)]
unsafe fn next<T: RowReducer>(last: Rank, cols: u64, keys: impl Fn(u64) -> [f32; CHUNK]) -> Rank {
    T::argmax(cols, |col| {
        let keys = keys(col);
        chunk_of(|i| if comes_after((keys[i], col as u32 + i as u32), last) { keys[i] } else { f32::NEG_INFINITY })
    })
}

impl Route {
    /// What divides a token's scores, given the logit of its first choice and the total of the chosen.
    ///
    /// # Safety
    ///
    /// All threads of the row call it, and the logits are live.
    #[inline(always)]
    pub(super) unsafe fn total<T: RowReducer>(&self, row: u64, first: f32, chosen: f32) -> f32 {
        let logits = Matrix { cols: self.router.experts.into(), ..self.logits.known(DType::F32) };
        match self.router {
            Router { normalizes: true, .. } => chosen,
            Router { is_sigmoid: true, .. } => 1.0,
            _ => T::sum(logits.cols, |col, [sums]| {
                let own = logits.load(row, col);
                add_inside(&logits, col, sums, |i, sum| sum + exp(own[i] - first));
            })[0],
        }
    }

    /// # Safety
    ///
    /// The logits are live, and have that row.
    #[inline(always)]
    pub(super) unsafe fn shared_weight(&self, row: u64) -> f32 {
        let gate = u64::from(self.router.experts);
        if self.logits.cols > gate { sigmoid(self.logits.known(DType::F32).get(row, gate)) } else { 1.0 }
    }
}

impl PerRow for Route {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        (self.logits.rows, self.router.experts.into())
    }

    #[inline(always)]
    unsafe fn row<T: RowReducer>(&self, row: u64) {
        let Router { experts, top_k, is_sigmoid, scale, .. } = self.router;
        let [all, groups, weights] = [self.logits, self.groups, self.weights].map(|own| own.known(DType::F32));
        let (logits, choices) = (Matrix { cols: experts.into(), ..all }, self.choices.known(DType::U32));
        let (mut last_group, group_size) = (TOP, (experts / (groups.cols as u32).max(1)).max(1));
        for _ in 0..if groups.is_present() { self.top_groups } else { 0 } {
            last_group = next::<T>(last_group, groups.cols, |col| groups.load(row, col));
        }
        let keys = |col: u64| {
            let mut keys = logits.load(row, col);
            if is_sigmoid {
                let bias = self.bias.known(DType::F32).load(0, col);
                keys = chunk_of(|i| sigmoid(keys[i]) + bias[i]);
            }
            if groups.is_present() {
                let group = |i: usize| (col as u32 + i as u32).min(experts - 1) / group_size;
                let is_out = |i: usize| comes_after((groups.get(row, group(i).into()), group(i)), last_group);
                keys = chunk_of(|i| if is_out(i) { f32::NEG_INFINITY } else { keys[i] });
            }
            keys
        };
        let (mut last, mut first, mut total) = (TOP, 0.0, 1e-20);
        for choice in 0..top_k {
            last = next::<T>(last, logits.cols, keys);
            let logit = logits.get(row, last.1.into());
            first = if choice == 0 { logit } else { first };
            let score = if is_sigmoid { sigmoid(logit) } else { exp(logit - first) };
            total += score;
            if T::is_leader() {
                choices.set_bits(row, choice.into(), last.1);
                weights.set(row, choice.into(), score);
            }
        }
        let total = self.total::<T>(row, first, total);
        if !T::is_leader() {
            return;
        }
        let routed = Matrix { cols: top_k.into(), ..weights };
        for col in (0..routed.chunks().1).map(|chunk| chunk * CHUNK as u64) {
            routed.store(row, col, routed.load(row, col).map(|score| score * (scale / total)));
        }
        if weights.cols > routed.cols {
            choices.set_bits(row, routed.cols, experts);
            weights.set(row, routed.cols, self.shared_weight(row));
        }
    }
}
