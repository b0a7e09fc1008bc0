//! Chooses the tokens of each step: continuous batching, chunked prefill and preemption. It touches no device.

use std::collections::VecDeque;
use std::ops::Range;

use super::pages::{PageTable, Pages};
use super::request::Request;
use super::sampling::Logprobs;
use crate::model::PAGE;

/// A request and its progress.
pub struct Sequence<T> {
    /// Whoever gets its tokens.
    pub owner: T,
    pub request: Request,
    /// The prompt, and then what has been written.
    pub tokens: Vec<u32>,
    /// How many of those have their keys and values in the cache, once the scheduled step has run.
    stored: usize,
    pub table: PageTable,
    /// While it runs, a number that no other running sequence has, below the most that may run.
    pub slot: u32,
    pub prompt_logprobs: Vec<Logprobs>,
    pub is_done: bool,
}

impl<T> Sequence<T> {
    pub fn written(&self) -> &[u32] {
        &self.tokens[self.request.prompt.len()..]
    }

    /// Whether logits inside its prompt are still needed.
    pub fn is_scoring(&self) -> bool {
        self.request.scores_prompt && self.written().is_empty()
    }
}

/// What one sequence adds to a step.
pub struct Share {
    /// Its place among the running ones.
    pub sequence: usize,
    pub positions: Range<usize>,
}

/// The sequences that run and that wait, each in the order of their arrival.
pub struct Scheduler<T> {
    pub running: Vec<Sequence<T>>,
    waiting: VecDeque<Sequence<T>>,
    pages: Pages,
    /// The slots that no sequence has.
    free_slots: Vec<u32>,
    /// Whether a sequence may start from another's pages. Those do not hold a recurrent state.
    pub shares_prefixes: bool,
    /// The most tokens in the chunks of a step; whole pages. With none, a prompt is read a token at a time.
    chunk_tokens: usize,
    preemptions: u64,
    reused_tokens: u64,
}

/// A scheduler's state, and its totals so far.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Sequences in the batch.
    pub running: usize,
    /// Sequences in the queue.
    pub waiting: usize,
    /// The pages of the running ones.
    pub pages_in_use: usize,
    /// How often a sequence had to give up its pages.
    pub preemptions: u64,
    /// Tokens whose keys and values were found in the cache.
    pub reused_tokens: u64,
}

impl<T> Scheduler<T> {
    pub fn new(pages: usize, most_running: usize, chunk_tokens: usize) -> Self {
        let (running, waiting, pages) = (Vec::new(), VecDeque::new(), Pages::new(pages));
        let free_slots = (0..most_running as u32).rev().collect();
        Self {
            running,
            waiting,
            pages,
            free_slots,
            shares_prefixes: true,
            chunk_tokens,
            preemptions: 0,
            reused_tokens: 0,
        }
    }

    pub fn load(&self) -> Load {
        let (running, waiting, pages_in_use) = (self.running.len(), self.waiting.len(), self.pages.in_use());
        Load { running, waiting, pages_in_use, preemptions: self.preemptions, reused_tokens: self.reused_tokens }
    }

    /// Queues a request, which must fit in the cache alone.
    pub fn submit(&mut self, request: Request, owner: T) {
        let (tokens, table, prompt_logprobs) = (request.prompt.clone(), PageTable::default(), Vec::new());
        self.waiting.push_back(Sequence {
            owner,
            request,
            tokens,
            stored: 0,
            table,
            slot: 0,
            prompt_logprobs,
            is_done: false,
        });
    }

    /// Drops the sequences that are done, or whose owners have gone.
    pub fn remove(&mut self, has_gone: impl Fn(&T) -> bool) {
        self.waiting.retain(|own| !has_gone(&own.owner));
        for mut own in self.running.extract_if(.., |own| own.is_done || has_gone(&own.owner)) {
            self.pages.release(&mut own.table);
            self.free_slots.push(own.slot);
        }
    }

    /// The next step, which must then be run: single tokens first, and then chunks.
    ///
    /// The oldest sequences come first for pages and for the chunks' tokens. So the oldest of all always goes on.
    pub fn schedule(&mut self) -> Vec<Share> {
        let (mut shares, mut budget, preemptions, mut index) = (Vec::new(), self.chunk_tokens, self.preemptions, 0);
        while index < self.running.len() || (self.preemptions == preemptions && self.admit(budget)) {
            let own = &mut self.running[index];
            if !self.pages.grow(&mut own.table, own.tokens.len()) {
                self.preempt_newest();
                continue;
            }
            let count = match own.tokens.len() - own.stored {
                left if left == 1 || self.chunk_tokens == 0 => 1,
                left => {
                    // The next chunk must start a page too.
                    let count = if left <= budget { left } else { budget / PAGE * PAGE };
                    budget -= count;
                    count
                }
            };
            if count > 0 {
                shares.push(Share { sequence: index, positions: own.stored..own.stored + count });
                own.stored += count;
                self.pages.publish(&mut own.table, &own.tokens[..own.stored]);
            }
            index += 1;
        }
        shares.sort_by_key(|share| share.positions.len() > 1);
        shares
    }

    /// Adds a token that follows a running sequence's others, all of which are stored by now.
    pub fn append(&mut self, sequence: usize, token: u32) {
        let own = &mut self.running[sequence];
        own.stored = own.tokens.len();
        self.pages.publish(&mut own.table, &own.tokens);
        own.tokens.push(token);
    }

    /// Starts the oldest waiting sequence, if its whole prompt has room and some of it can be read in this step.
    fn admit(&mut self, budget: usize) -> bool {
        let Some((own, &slot)) = self.waiting.front_mut().zip(self.free_slots.last()) else {
            return false;
        };
        if budget < own.tokens.len().min(PAGE).min(self.chunk_tokens) {
            return false;
        }
        // The last token is always read, for its logits.
        let prefix = if own.is_scoring() || !self.shares_prefixes { &[] } else { &own.tokens[..own.tokens.len() - 1] };
        let Some(opened) = self.pages.open(prefix, own.tokens.len()) else { return false };
        ((own.table, own.stored), own.slot) = (opened, slot);
        self.free_slots.pop();
        self.reused_tokens += own.stored as u64;
        self.running.extend(self.waiting.pop_front());
        true
    }

    /// Its full pages stay in the cache while there is room, so less than all of it may have to be read again.
    fn preempt_newest(&mut self) {
        if let Some(mut own) = self.running.pop() {
            self.pages.release(&mut own.table);
            self.free_slots.push(own.slot);
            own.prompt_logprobs.clear();
            self.waiting.push_front(own);
            self.preemptions += 1;
        }
    }
}

#[cfg(test)]
mod tests;
