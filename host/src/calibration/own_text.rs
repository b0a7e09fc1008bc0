//! Text that the dense model writes itself, at temperature 1, in place of a data set.

use std::collections::HashSet;

use fastrand::Rng;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::packing::{Round, pack};
use super::windows::{TextSize, Windows};
use crate::device::{Arena, Engine};
use crate::formats::{Tokenizer, chat_opening};
use crate::inference::{BatchSampler, Weights};
use crate::journal::Journal;
use crate::model::{Model, Spec};
use crate::types::{Error, Progress, Rank, Result};

/// More sequences than this at once make a GPU no faster.
const MOST_SEQUENCES: u64 = 2048;
/// What the KV cache may take, if the device has more.
const CACHE_BYTES: u64 = 64 << 30;

/// A round of sampled text.
pub struct OwnText {
    pub windows: Windows,
    /// The share of the sampled documents that were dropped, because they fell into a loop.
    pub looping_share: f64,
}

/// A few more documents than are needed, so that dropped ones seldom cost another round.
fn with_spares(documents: u64) -> u64 {
    documents + documents / 32 + 1
}

/// Samples rounds of text. A round depends on the seed and on its number, and not on the batch size or the ranks.
pub struct TextSampler {
    tokenizer: Tokenizer,
    /// What a document opens with, in turn. `None` stands for a random word.
    openings: Vec<Vec<Option<u32>>>,
    words: Vec<u32>,
    end_token: Option<u32>,
    seed: u64,
}

impl TextSampler {
    /// Plans to sample a rank's part of a text in the largest useful batch that ends within `room`, or else one document at a time.
    pub fn plan(arena: &mut Arena, room: u64, spec: &Spec, size: TextSize, round: Round, rank: Rank) -> BatchSampler {
        let seq_len = round.document_tokens().min(size.seq_len);
        let documents = with_spares(size.tokens.div_ceil(seq_len)).div_ceil(rank.count.into());
        let batches = (documents.div_ceil(MOST_SEQUENCES)..=documents).map(|rounds| documents.div_ceil(rounds));
        let room = room.min(arena.peak().saturating_add(CACHE_BYTES));
        arena.first_fit(room, batches, |arena, batch| BatchSampler::new(arena, spec, batch, seq_len))
    }

    pub fn new(model: &Model, seed: u64, journal: &mut Journal) -> Result<Self> {
        let (tokenizer, spec) = (model.tokenizer()?, &model.spec);
        let words = tokenizer.ordinary_ids();
        if words.is_empty() {
            return Err(Error::Model("the tokenizer has no ordinary tokens; give text with --calibration".into()));
        }
        // A random first word widens the subjects, and shows the model openings that it would seldom choose.
        let random = tokenizer.opening(spec.start_token).map(Some).into_iter().chain([None]).collect();
        let plain = vec![spec.start_token.or(spec.end_token)];
        let chat = match chat_opening(&model.checkpoint.folder) {
            Some(Ok(text)) => Some(tokenizer.encode(&text, false)?.into_iter().map(Some).collect::<Vec<_>>())
                .filter(|ids| !ids.is_empty()),
            Some(Err(why)) => {
                journal.fall_back("chat template", format!("it failed ({why}), so none of the text is chat"));
                None
            }
            None => None,
        };
        let usual = chat.unwrap_or(plain.clone());
        let openings = vec![usual.clone(), plain, usual, random];
        Ok(Self { tokenizer, openings, words, end_token: spec.end_token, seed })
    }

    /// Samples a round's documents, and packs them into windows. `progress` counts their tokens. All ranks
    /// get the whole round.
    pub fn sample(
        &self,
        engine: &Engine,
        weights: Weights,
        sampler: &BatchSampler,
        round: u64,
        size: TextSize,
        progress: &mut Progress,
    ) -> Result<OwnText> {
        let seed = if round == 0 { self.seed } else { xxh3_64_with_seed(&round.to_le_bytes(), self.seed) };
        let mut prompts = Rng::with_seed(seed);
        let (needed, mut ready, mut loops) = (size.tokens.div_ceil(sampler.seq_len()) as usize, Vec::new(), 0);
        let (rank, length) = (engine.rank(), sampler.seq_len() as usize);
        let (ranks, batch) =
            (rank.count as usize, engine.gather(&[sampler.batch()])?.into_iter().fold(usize::MAX, Ord::min));
        while ready.len() < needed {
            let (count, begun) = (with_spares((needed - ready.len()) as u64) as usize, ready.len() + loops);
            let numbers = begun..begun + count.div_ceil(ranks).min(batch) * ranks;
            let all = Vec::from_iter(numbers.map(|number| self.begin(number, length, &mut prompts)));
            let (mut own, seeds): (Vec<_>, Vec<_>) = rank.share_of(&all).iter().cloned().unzip();
            let stepped = |tokens| progress.advance(tokens * ranks as u64);
            engine.agreed(sampler.fill(engine, weights, &mut own, &seeds, stepped))?;
            let written = engine.gather(&own.concat())?;
            let judged: Vec<_> = written.par_chunks(length).map(|own| (own.to_vec(), is_loop(own))).collect();
            for (number, (document, is_loop)) in (begun..).zip(judged) {
                // A model that does little but loop must still come to an end.
                if is_loop && loops < 8 + number * 3 / 4 { loops += 1 } else { ready.push(document) }
            }
        }
        let looping_share = loops as f64 / (loops + ready.len()) as f64;
        let kind = if round == 0 { Round::First } else { Round::Later };
        let windows = pack(&ready[..needed], size, self.end_token, kind, Rng::with_seed(!seed));
        Ok(OwnText { windows: windows.opened_for(&weights.network().spec), looping_share })
    }

    /// A document that has only its prompt, and the seed of its continuation.
    fn begin(&self, number: usize, length: usize, prompts: &mut Rng) -> (Vec<u32>, u32) {
        let opening = &self.openings[number % self.openings.len()];
        let mut word = || self.words[prompts.usize(..self.words.len())];
        let document = opening.iter().take(length.div_ceil(2)).map(|token| token.unwrap_or_else(&mut word)).collect();
        (document, prompts.u32(..))
    }

    /// Windows as the rows of a `.jsonl` file.
    pub fn to_rows(&self, windows: &Windows) -> Result<String> {
        windows
            .iter()
            .map(|ids| Ok(format!("{}\n", serde_json::json!({ "text": self.tokenizer.decode(ids)? }))))
            .collect()
    }
}

/// Whether most of a document repeats earlier runs of eight tokens.
fn is_loop(document: &[u32]) -> bool {
    2 * document.windows(8).collect::<HashSet<_>>().len() < document.windows(8).len()
}

#[cfg(test)]
mod tests {
    use super::is_loop;

    #[test]
    fn a_document_that_falls_into_a_cycle_is_a_loop() {
        let cycling_from = |start: u32| (0..512).map(|at| if at < start { at } else { at % 13 }).collect::<Vec<_>>();
        assert_eq!([0, 200, 300, 512].map(|start| is_loop(&cycling_from(start))), [true, true, false, false]);
        assert!(!is_loop(&[1, 1, 1]));
    }
}
