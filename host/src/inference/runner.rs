//! Runs the scheduler's steps on a decoder, and hands out their tokens.

use rayon::prelude::*;
use tb_kernels::ops::Sample;

use super::decoder::{DecodeSession, Decoder, DecoderShape, Input, MOST_STEPS, Weights};
use super::request::{Finish, Request, Token, overflow};
use super::sampling::Logprobs;
use super::scheduler::{Load, Scheduler, Sequence, Share};
use crate::device::Engine;
use crate::model::PAGE;
use crate::types::{Error, Result};

/// Continues any number of prompts at once. `T` stands for whoever gets a sequence's tokens.
pub struct Runner<'a, T> {
    session: DecodeSession<'a>,
    scheduler: Scheduler<T>,
    shape: DecoderShape,
    /// Whether the device may take several steps before the host sees their tokens, which spares a GPU the wait between
    /// them. Tokens then come in bursts, and a new request starts that much later.
    pub runs_ahead: bool,
}

impl<'a, T: Sync> Runner<'a, T> {
    /// Starts with a cache that holds nothing.
    pub fn new(engine: &'a Engine, decoder: &'a Decoder, weights: Weights<'a>) -> Result<Self> {
        let shape @ DecoderShape { sequences, chunk_tokens, pages, .. } = decoder.shape;
        let mut scheduler = Scheduler::new(pages as usize, sequences as usize, chunk_tokens as usize);
        scheduler.shares_prefixes = !weights.network().spec.has_state();
        Ok(Self { session: decoder.start(engine, weights)?, scheduler, shape, runs_ahead: engine.info().is_gpu })
    }

    /// Queues a request, whose tokens the model has.
    pub fn submit(&mut self, request: Request, owner: T) -> Result<()> {
        let (prompt, room) = (request.prompt.len(), self.shape.seq_len.min(self.shape.pages * PAGE as u64));
        // The last token that is written is never read.
        if prompt == 0 || request.max_tokens == 0 || (prompt + request.max_tokens - 1) as u64 > room {
            return Err(Error::Internal(format!("{prompt} and {} tokens in {:?}", request.max_tokens, self.shape)));
        }
        self.scheduler.submit(request, owner);
        Ok(())
    }

    /// Drops the sequences whose owners have gone, and frees their pages.
    pub fn cancel(&mut self, has_gone: impl Fn(&T) -> bool) {
        self.scheduler.remove(has_gone);
    }

    /// What it is doing, and has done.
    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    /// Whether any sequence runs or waits.
    pub fn is_busy(&self) -> bool {
        self.load().running + self.load().waiting > 0
    }

    /// Whether any sequence has yet to get its first token.
    pub fn is_reading(&self) -> bool {
        self.load().waiting > 0 || self.scheduler.running.iter().any(|own| own.written().is_empty())
    }

    /// Steps until all sequences have ended, or `take` fails.
    pub fn finish(&mut self, mut take: impl FnMut(&mut T, Result<Token>) -> Result<()>) -> Result<()> {
        while self.is_busy() {
            self.step(&mut take)?;
        }
        Ok(())
    }

    /// Takes a step, or a few, and shows `take` each new token. A sequence whose logits overflow gets an error and ends.
    pub fn step(&mut self, mut take: impl FnMut(&mut T, Result<Token>) -> Result<()>) -> Result<()> {
        let shares = self.scheduler.schedule();
        if shares.is_empty() {
            return Ok(());
        }
        let (turns, mut logits) = (self.turns(&shares), Vec::new());
        for turn in 0..turns {
            let inputs = shares.iter().map(|share| input(&self.scheduler.running[share.sequence], share, turn));
            self.session.step(&Vec::from_iter(inputs), turn > 0)?;
            logits = self.edit_logits(&shares)?;
            self.session.draw(turn)?;
        }
        let drawn = self.session.fetch_drawn(turns)?;
        self.score_prompts(&shares)?;
        let running = &self.scheduler.running;
        let score = |((share, logits), &id): ((&Share, &Option<Vec<f32>>), &u32)| {
            let top = running[share.sequence].request.logprobs.filter(|_| id != Sample::OVERFLOW)?;
            Some(Logprobs::new(logits.as_ref()?, id, top))
        };
        let logprobs: Vec<_> =
            shares.par_iter().zip(&logits).zip(&drawn).with_min_len(min_len(&logits)).map(score).collect();
        for (row, (share, mut logprobs)) in shares.iter().zip(logprobs).enumerate() {
            if is_at_end(&self.scheduler.running[share.sequence], share) {
                for &id in drawn[row..].iter().step_by(shares.len()) {
                    let token = self.accept(share.sequence, id, logprobs.take());
                    let own = &mut self.scheduler.running[share.sequence];
                    own.is_done = token.as_ref().map_or(true, |token| token.finish.is_some());
                    take(&mut own.owner, token)?;
                    if own.is_done {
                        break;
                    }
                }
            }
        }
        self.scheduler.remove(|_| false);
        Ok(())
    }

    /// How many steps these sequences can take before the host has to see a token or to find a page.
    fn turns(&self, shares: &[Share]) -> usize {
        let own_turns = |share: &Share| {
            let own = &self.scheduler.running[share.sequence];
            if !self.runs_ahead || share.positions.len() > 1 || needs_logits(own) {
                return 1;
            }
            // The first tokens are shown one by one, so that a short answer is not late.
            let written = if is_at_end(own, share) { own.written().len() } else { 0 };
            written.clamp(1, MOST_STEPS).min(own.request.max_tokens - written).min(PAGE - share.positions.start % PAGE)
        };
        shares.iter().map(own_turns).min().unwrap_or(1)
    }

    /// Applies each sequence's penalties and filters to its logits. Gives them as they were, where they were fetched.
    fn edit_logits(&self, shares: &[Share]) -> Result<Vec<Option<Vec<f32>>>> {
        let running = &self.scheduler.running;
        let fetch = |(row, share): (usize, &Share)| {
            let own = &running[share.sequence];
            (is_at_end(own, share) && needs_logits(own)).then(|| self.session.fetch_logits(row)).transpose()
        };
        let logits = shares.iter().enumerate().map(fetch).collect::<Result<Vec<_>>>()?;
        let edit = |(share, logits): (&Share, &Option<Vec<f32>>)| {
            let own = &running[share.sequence];
            let mut logits = logits.as_ref().filter(|_| own.request.sampling.edits())?.clone();
            own.request.sampling.edit(&mut logits, &own.request.prompt, own.written());
            Some(logits)
        };
        let edited: Vec<_> = shares.par_iter().zip(&logits).with_min_len(min_len(&logits)).map(edit).collect();
        for (row, edited) in edited.iter().enumerate() {
            edited.as_ref().map_or(Ok(()), |logits| self.session.store_logits(row, logits))?;
        }
        Ok(logits)
    }

    /// Adds the log-probabilities of the prompts that this step read. It overwrites the logits.
    fn score_prompts(&mut self, shares: &[Share]) -> Result<()> {
        let (mut row, most) = (0, self.shape.sequences as usize);
        for Share { sequence, positions } in shares {
            let own = &mut self.scheduler.running[*sequence];
            if let Some(top) = own.request.logprobs.filter(|_| own.is_scoring()) {
                let targets = &own.tokens[positions.start + 1..own.tokens.len().min(positions.end + 1)];
                for (first, targets) in (row..).step_by(most).zip(targets.chunks(most)) {
                    self.session.predict_after(first..first + targets.len())?;
                    let logits = (0..targets.len()).map(|row| self.session.fetch_logits(row));
                    let pairs = logits.collect::<Result<Vec<_>>>()?.into_par_iter().zip(targets);
                    own.prompt_logprobs.par_extend(pairs.map(|(logits, &id)| Logprobs::new(&logits, id, top)));
                }
            }
            row += positions.len();
        }
        Ok(())
    }

    fn accept(&mut self, sequence: usize, id: u32, logprobs: Option<Logprobs>) -> Result<Token> {
        if id == Sample::OVERFLOW {
            return Err(overflow());
        }
        self.scheduler.append(sequence, id);
        let own = &mut self.scheduler.running[sequence];
        let finish = match own.request.stop_tokens.contains(&id) {
            true => Some(Finish::Stop),
            false => (own.written().len() == own.request.max_tokens).then_some(Finish::Length),
        };
        Ok(Token { id, logprobs, prompt_logprobs: std::mem::take(&mut own.prompt_logprobs), finish })
    }
}

/// Whether a step reads a sequence's last token, and so gives it a new one.
fn is_at_end<T>(own: &Sequence<T>, share: &Share) -> bool {
    share.positions.end == own.tokens.len()
}

fn needs_logits<T>(own: &Sequence<T>) -> bool {
    own.request.logprobs.is_some() || own.request.sampling.edits()
}

/// The fewest sequences for a thread. With no logits to work on, waking another would only delay the step.
fn min_len(logits: &[Option<Vec<f32>>]) -> usize {
    if logits.iter().any(Option::is_some) { 1 } else { logits.len() }
}

/// A sequence's input, so many steps after the scheduled one.
fn input<'a, T>(own: &'a Sequence<T>, share: &Share, turn: usize) -> Input<'a> {
    let (sampling, positions) = (&own.request.sampling, share.positions.clone());
    Input {
        position: positions.start + turn,
        stream: sampling.stream(positions.end + turn),
        tokens: &own.tokens[positions],
        pages: &own.table.pages,
        slot: own.slot,
        temperature: sampling.temperature as f32,
    }
}
