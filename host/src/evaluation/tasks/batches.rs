//! Packs continuations into batches in which neighbours share their first tokens. It touches no device.

use std::ops::Range;

/// Tokens whose last ones are scored.
pub struct Continuation {
    pub tokens: Vec<u32>,
    /// The first that is scored. It is at least 1, and at most the last.
    pub start: usize,
}

impl Continuation {
    /// The tokens that the model reads. The last one predicts nothing.
    pub fn inputs(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }
}

/// A token that is scored.
pub struct Target {
    /// The row that predicts it.
    pub row: u32,
    pub token: u32,
    /// The index of its continuation.
    pub owner: usize,
}

/// The columns of [`SharedPrefixes`](crate::model::SharedPrefixes), with each row's token.
#[derive(Default)]
pub struct Batch {
    pub ids: Vec<u32>,
    pub positions: Vec<u32>,
    pub places: Vec<u32>,
    pub rows: Vec<u32>,
    pub window: usize,
    pub targets: Vec<Target>,
}

/// Batches whose windows have at most `capacity` tokens, which must hold the longest continuation. `groups` has the
/// indices of each question's continuations, which stay together.
pub fn pack(all: &[Continuation], groups: impl Iterator<Item = Range<usize>>, capacity: usize) -> Vec<Batch> {
    let mut groups =
        Vec::from_iter(groups.map(|own| (all[own.clone()].iter().map(|own| own.inputs().len()).max(), own)));
    // The longest come first, so a batch's first question sets its window, and little is padding.
    groups.sort_by_key(|(longest, _)| std::cmp::Reverse(*longest));
    let (mut batches, mut previous) = (Vec::<Batch>::new(), &[][..]);
    for (longest, group) in groups {
        let window = longest.unwrap_or(0);
        for index in group {
            if batches.last().is_none_or(|batch| batch.rows.len() + batch.window > capacity) {
                batches.push(Batch { window, ..Batch::default() });
                previous = &[];
            }
            let last = batches.len() - 1;
            previous = batches[last].add(index, &all[index], previous);
        }
    }
    batches
}

/// Divides batches into rounds of at most so many tokens, or else of one batch. A shared token counts once.
pub fn rounds(batches: &[Batch], most: usize) -> Vec<Range<usize>> {
    let (mut rounds, mut tokens) = (Vec::<Range<usize>>::new(), 0);
    for (index, batch) in batches.iter().enumerate() {
        tokens += batch.ids.len();
        match rounds.last_mut() {
            Some(round) if tokens <= most => round.end += 1,
            _ => {
                rounds.push(index..index + 1);
                tokens = batch.ids.len();
            }
        }
    }
    rounds
}

impl Batch {
    /// Adds a continuation after the window that has `previous`, and gives the tokens of the window that is now last.
    fn add<'a>(&mut self, owner: usize, own: &'a Continuation, mut previous: &'a [u32]) -> &'a [u32] {
        let inputs = own.inputs();
        let shared = inputs.iter().zip(previous).take_while(|(own, other)| own == other).count();
        if shared < inputs.len() {
            let (first, before) = (self.rows.len(), self.rows.len().saturating_sub(self.window));
            self.rows.extend_from_within(before..before + shared);
            for (position, &id) in inputs.iter().enumerate().skip(shared) {
                self.places.push(self.rows.len() as u32);
                self.rows.push(self.ids.len() as u32);
                self.positions.push(position as u32);
                self.ids.push(id);
            }
            // Attention is causal, so any row will do as padding.
            self.rows.resize(first + self.window, 0);
            previous = inputs;
        }
        let rows = &self.rows[self.rows.len() - self.window..];
        let scored = rows.iter().zip(&own.tokens[1..]).skip(own.start - 1);
        self.targets.extend(scored.map(|(&row, &token)| Target { row, token, owner }));
        previous
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_is_read_once() {
        let all =
            [&[1, 2, 3, 4][..], &[1, 2, 5, 6, 7], &[1, 2, 8]].map(|own| Continuation { tokens: own.into(), start: 2 });
        assert_eq!(pack(&all, std::iter::once(0..3), 100)[0].ids, [1, 2, 3, 5, 6]);
    }

    #[test]
    fn a_round_is_filled_by_its_distinct_tokens() {
        let batches =
            [3, 4, 9, 2, 2, 4].map(|count| Batch { ids: vec![0; count], rows: vec![0; 9], ..Batch::default() });
        assert_eq!(rounds(&batches, 7), [0..2, 2..3, 3..5, 5..6]);
    }

    #[test]
    fn every_target_is_predicted_from_its_own_tokens() {
        let mut rng = fastrand::Rng::with_seed(0);
        for capacity in 8..60 {
            let mut random = |_| {
                let tokens = Vec::from_iter((0..rng.usize(2..=9)).map(|_| rng.u32(..2)));
                Continuation { start: rng.usize(1..tokens.len()), tokens }
            };
            let all = Vec::from_iter((0..30).map(&mut random));
            let mut next = Vec::from_iter(all.iter().map(|own| own.start));
            for batch in pack(&all, (0..10).map(|group| 3 * group..3 * group + 3), capacity) {
                assert!(batch.rows.len() <= capacity && batch.rows.len() % batch.window == 0);
                for Target { row, token, owner } in batch.targets {
                    let (place, position) =
                        (batch.places[row as usize] as usize, batch.positions[row as usize] as usize);
                    let seen = batch.rows[place - position..=place].iter().map(|&row| batch.ids[row as usize]);
                    assert_eq!(Vec::from_iter(seen.chain([token])), all[owner].tokens[..=next[owner]]);
                    assert_eq!(place % batch.window, position);
                    next[owner] += 1;
                }
            }
            assert!(all.iter().zip(next).all(|(own, next)| next == own.tokens.len()));
        }
    }
}
