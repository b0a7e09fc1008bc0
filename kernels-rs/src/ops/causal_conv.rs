use crate::PerItem;
use crate::intrinsics::fma;
use crate::matrix::{CHUNK, DType, Matrix, chunk_of};
use crate::recurrence::own_state;

/// A causal convolution of each channel on its own: from +0, `fma(weight, input, sum)` over the last [`Self::TAPS`] tokens
/// of a sequence, the oldest first.
///
/// Before a sequence's first token the inputs are 0, unless it has a state and that token's position is above 0. The state
/// then gets the sequence's last inputs. Sequences have different slots, and one that is out of range has no state.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CausalConv {
    /// (sequences x window) x channels, bf16, where 8 divides the channels.
    pub input: Matrix,
    /// channels x [`Self::TAPS`], f32.
    pub weights: Matrix,
    /// With a state: sequences x 1, u32. Each one's row of it.
    pub slots: Matrix,
    /// With a state: tokens x 1, u32.
    pub positions: Matrix,
    /// Optional, updated: slots x (([`Self::TAPS`] - 1) x channels), f32. The oldest token is first.
    pub state: Matrix,
    /// Output: the shape of `input`, bf16.
    pub out: Matrix,
    /// The tokens of a sequence.
    pub window: u32,
    /// Whether each sequence runs from its last token to its first, which is the backward pass.
    pub reverse: bool,
}

impl CausalConv {
    /// The tokens that an output depends on.
    pub const TAPS: usize = 4;
}

const PAST: usize = CausalConv::TAPS - 1;
/// The tokens of a thread. Only the first such run of a sequence touches its state.
const RUN: u64 = 16;

per_item_entry!(causal_conv: CausalConv, resident = 2);

impl PerItem for CausalConv {
    #[inline(always)]
    fn extent(&self) -> (u64, u64) {
        let window = u64::from(self.window).max(1);
        (self.input.rows / window * window.div_ceil(RUN), self.input.chunks().1)
    }

    #[inline(always)]
    unsafe fn item(&self, run: u64, index: u64) {
        let ([input, out], window) = ([self.input, self.out].map(|own| own.known(DType::Bf16)), u64::from(self.window));
        let runs = window.div_ceil(RUN).max(1);
        let (sequence, start, col) = (run / runs, run % runs * RUN, index * CHUNK as u64);
        let row = |step: u64| sequence * window + if self.reverse { window - 1 - step } else { step };
        let state = own_state(self.state, [self.slots, self.positions], sequence, sequence * window);
        // The inputs of the state, and then those of the batch.
        let earlier = |at: u64| match state {
            _ if at >= PAST as u64 => input.load(row(at - PAST as u64), col),
            Some((own, true)) => own.load(0, at * input.cols + col),
            _ => [0.0; CHUNK],
        };
        let mut past = [earlier(start), earlier(start + 1), earlier(start + 2)];
        if let Some((own, _)) = state.filter(|_| start == 0) {
            (0..PAST as u64).for_each(|at| own.store(0, at * input.cols + col, earlier(window + at)));
        }
        let tap = |tap: u64| chunk_of(|i| self.weights.known(DType::F32).get(col + i as u64, tap));
        let weights = [tap(0), tap(1), tap(2), tap(3)];
        for step in start..window.min(start + RUN) {
            let inputs = [past[0], past[1], past[2], input.load(row(step), col)];
            out.store(
                row(step),
                col,
                chunk_of(|i| (0..Self::TAPS).fold(0.0, |sum, tap| fma(weights[tap][i], inputs[tap][i], sum))),
            );
            past = [inputs[1], inputs[2], inputs[3]];
        }
    }
}
