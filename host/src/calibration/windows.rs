//! Text, cut into windows of tokens.

use crate::device::DeviceInfo;
use crate::formats::Corpus;
use crate::journal::Journal;
use crate::model::{Model, Spec};
use crate::types::{Error, Level, Observer, Rank, Result};

/// The sequence length that the pruning papers calibrate and score with.
const USUAL_LENGTH: u64 = 2048;
/// With fewer tokens than this, statistics and scores mean nothing.
const FEWEST_TOKENS: u64 = 32;

/// Whole windows of one length, one after another.
#[derive(Clone, Default)]
pub struct Windows {
    pub tokens: Vec<u32>,
    pub seq_len: u64,
}

/// Something of the text that a job calibrates on, and of the text that it is judged on.
#[derive(Clone, Copy, Default)]
pub struct Split<T> {
    pub calibration: T,
    pub held_out: T,
}

impl Split<Windows> {
    /// A hash of all tokens.
    pub fn hash(&self) -> String {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        [&self.calibration, &self.held_out].iter().for_each(|part| hash.update(bytemuck::cast_slice(&part.tokens)));
        format!("{:016x}", hash.digest())
    }
}

/// The size of some windows, which is all that a plan needs of them.
#[derive(Clone, Copy, Default)]
pub struct TextSize {
    pub tokens: u64,
    pub seq_len: u64,
}

impl TextSize {
    /// One rank's part of windows that the ranks divide.
    pub fn share(self, rank: Rank) -> Self {
        Self { tokens: self.tokens / u64::from(rank.count), ..self }
    }

    /// Tokens in a batch of whole windows: enough to fill a GPU, or few enough to stay near a CPU's cache.
    pub fn batch(self, device: &DeviceInfo) -> u64 {
        let wanted: u64 = if device.is_gpu { 16_384 } else { 4096 };
        ((wanted / self.seq_len).max(1) * self.seq_len).min(self.tokens)
    }
}

/// How much text a job wants, in windows.
#[derive(Clone, Copy)]
pub struct TextBudget {
    pub seq_len: u64,
    pub calibration: u64,
    pub held_out: u64,
    /// The windows of a file that come before the held-out ones, however many are calibrated on.
    pub before_held_out: u64,
    /// The ranks, which each take equally many of the windows to calibrate on.
    pub ranks: u64,
}

impl Windows {
    /// The papers' length, as far as the model's context allows.
    pub fn usual_length(spec: &Spec) -> u64 {
        USUAL_LENGTH.min(spec.context_length)
    }

    /// The length that was asked for, or else the usual one.
    pub fn choose_length(spec: &Spec, asked: Option<u64>) -> Result<u64> {
        match asked.unwrap_or(Self::usual_length(spec)) {
            length if (2..=spec.context_length).contains(&length) => Ok(length),
            length => Err(Error::Usage(format!(
                "--seq-len is {length}, but this model takes windows of 2 to {} tokens",
                spec.context_length
            ))),
        }
    }

    /// Follows the protocol of the pruning papers: join the documents, tokenize once, and cut windows that do not overlap.
    pub fn for_scoring(
        model: &Model,
        mut corpus: Corpus,
        length: u64,
        most: Option<u64>,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let mut tokens = model.tokenizer()?.join(&mut corpus, most.unwrap_or(u64::MAX).saturating_mul(length))?;
        let (path, found) = (corpus.name(), tokens.len() as u64);
        if found < 2 {
            return Err(Error::Text(format!("{path} has too little text to score; give at least a sentence")));
        }
        let count = (found / length).max(1);
        if found < length || most > Some(count) {
            observer
                .say(Level::Warn, format!("{path} has only {found} tokens; scoring {count} x {}", length.min(found)));
        }
        tokens.truncate((count.min(most.unwrap_or(count)) * length) as usize);
        Ok(Self { tokens, seq_len: length.min(found) }.opened_for(&model.spec))
    }

    /// Packs documents into windows to hold out, and others to calibrate on. Also gives the tokens before the former.
    pub fn for_calibration(
        model: &Model,
        mut corpus: Corpus,
        budget: TextBudget,
        journal: &mut Journal,
    ) -> Result<(Split<Self>, u64)> {
        let with_held_out = |windows: u64| windows.saturating_add(budget.held_out).saturating_mul(budget.seq_len);
        let wanted = with_held_out(budget.calibration);
        let most = wanted.max(with_held_out(budget.before_held_out));
        let mut tokens = model.tokenizer()?.pack(&mut corpus, model.spec.end_token, most)?;
        let (path, found) = (corpus.name(), most.min(tokens.len() as u64));
        if found < FEWEST_TOKENS.min(wanted) {
            return Err(Error::Text(format!(
                "{path} has {found} tokens, too few to calibrate on; give at least a few pages"
            )));
        }
        let TextBudget { seq_len: length, calibration, held_out, before_held_out, ranks } = budget.within(found);
        if calibration == 0 {
            let remedy = "give more text, or lower --seq-len";
            return Err(Error::Text(format!("{path} has only {found} tokens, too few for {ranks} GPUs; {remedy}")));
        }
        if found < wanted {
            let message = format!(
                "{path} has only {found} tokens: calibrating on {calibration} x {length}, and holding out {held_out} x {length}"
            );
            journal.fall_back("calibration", message);
        }
        let [start, end] = [before_held_out, before_held_out + held_out].map(|windows| (windows * length) as usize);
        let held_out = Vec::from_iter(tokens.drain(start..end));
        tokens.truncate((calibration * length) as usize);
        let [calibration, held_out] =
            [tokens, held_out].map(|tokens| Self { tokens, seq_len: length }.opened_for(&model.spec));
        Ok((Split { calibration, held_out }, start as u64))
    }

    /// For a model that needs it, puts the start token in place of each window's first token.
    pub fn opened_for(mut self, spec: &Spec) -> Self {
        if let Some(start) = spec.window_opener {
            self.tokens.iter_mut().step_by(self.seq_len as usize).for_each(|first| *first = start);
        }
        self
    }

    /// The first so many windows to calibrate on, and the others to hold out.
    pub fn split(mut self, calibration: u64) -> Split<Self> {
        let held_out = Self { tokens: self.tokens.split_off((calibration * self.seq_len) as usize), ..self };
        Split { calibration: self, held_out }
    }

    /// The same windows in a random order.
    pub fn shuffled(&self, seed: u64) -> Self {
        let mut windows = Vec::from_iter(self.iter());
        fastrand::Rng::with_seed(seed).shuffle(&mut windows);
        Self { tokens: windows.concat(), seq_len: self.seq_len }
    }

    pub fn size(&self) -> TextSize {
        TextSize { tokens: self.tokens.len() as u64, seq_len: self.seq_len }
    }

    pub fn iter(&self) -> std::slice::Chunks<'_, u32> {
        self.tokens.chunks(self.seq_len as usize)
    }
}

impl TextBudget {
    /// The default windows of one rank on a GPU, or else on a CPU.
    pub fn usual(is_fast: bool, seq_len: u64) -> Self {
        let (calibration, held_out) = if is_fast { (128, 16) } else { (16, 4) };
        Self { seq_len, calibration, held_out, before_held_out: calibration, ranks: 1 }
    }

    /// The size of all its windows together.
    pub fn whole(self) -> TextSize {
        TextSize { tokens: (self.calibration + self.held_out) * self.seq_len, seq_len: self.seq_len }
    }

    pub fn sizes(self) -> Split<TextSize> {
        let size = |windows: u64| TextSize { tokens: windows.saturating_mul(self.seq_len), seq_len: self.seq_len };
        Split { calibration: size(self.calibration), held_out: size(self.held_out) }
    }

    /// The nearest budget that so many tokens allow. A window is always held out, and which ones are does not depend on
    /// how many are calibrated on.
    fn within(self, tokens: u64) -> Self {
        let length = self.seq_len.min(tokens / 2);
        let windows = tokens / length;
        let first = windows.min(self.before_held_out + self.held_out);
        let held_out = self.held_out.min(first.saturating_sub(self.before_held_out).max(first / 9).max(1));
        let calibration = self.calibration.min(windows - held_out) / self.ranks * self.ranks;
        Self { seq_len: length, calibration, held_out, before_held_out: first - held_out, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::TextBudget;

    #[test]
    fn little_text_is_shared_out_and_never_used_twice() {
        let within = |tokens| {
            let TextBudget { seq_len: length, calibration, held_out, .. } = TextBudget::usual(true, 100).within(tokens);
            assert!(held_out >= 1 && calibration >= 1 && (calibration + held_out) * length <= tokens);
            [length, calibration, held_out]
        };
        assert_eq!([14_400, 1850, 250, 33].map(within), [[100, 128, 16], [100, 16, 2], [100, 1, 1], [16, 1, 1]]);
        (32..15_000).for_each(|tokens| _ = within(tokens));
    }
}
