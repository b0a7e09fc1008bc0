//! Which pages of the KV cache each sequence has. Sequences that start alike share their full pages.

use std::collections::{BTreeMap, HashMap};

use crate::model::PAGE;

/// What a full page holds: the serial number of the page before it, or 0, and its own tokens. The tokens are compared
/// whole, so no two prefixes are ever taken for one.
type Contents = (u64, [u32; PAGE]);

/// The pages of one sequence.
#[derive(Default)]
pub struct PageTable {
    pub pages: Vec<u32>,
    /// How many of them are known to the index of prefixes.
    indexed: usize,
    /// The serial number of the last of those.
    serial: u64,
}

#[derive(Clone, Default)]
struct Page {
    users: u32,
    contents: Option<Contents>,
    /// Its key in [`Pages::idle`].
    released: u64,
}

/// All pages of a cache.
pub struct Pages {
    all: Vec<Page>,
    /// Those that hold nothing, as a stack, so that the same memory is used again.
    empty: Vec<u32>,
    /// Those that hold a prefix which no sequence uses, by the time of their release.
    idle: BTreeMap<u64, u32>,
    /// The page that holds some contents, and its serial number.
    index: HashMap<Contents, (u32, u64)>,
    /// Gives serial numbers and times.
    counter: u64,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        let (all, empty) = (vec![Page::default(); count], (0..count as u32).rev().collect());
        Self { all, empty, idle: BTreeMap::new(), index: HashMap::new(), counter: 0 }
    }

    /// The pages that sequences have.
    pub fn in_use(&self) -> usize {
        self.all.len() - self.available()
    }

    fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    /// Gives a sequence of so many tokens its pages, if there are enough, and counts the tokens that they hold already.
    /// Those are the longest known start of `prefix`.
    pub fn open(&mut self, prefix: &[u32], tokens: usize) -> Option<(PageTable, usize)> {
        let mut table = PageTable::default();
        for &own in prefix.as_chunks().0 {
            let Some(&(page, serial)) = self.index.get(&(table.serial, own)) else { break };
            table.pages.push(page);
            table.serial = serial;
        }
        table.indexed = table.pages.len();
        let busy = table.pages.iter().filter(|&&page| self.all[page as usize].users > 0).count();
        if tokens.div_ceil(PAGE) - busy > self.available() {
            return None;
        }
        for &page in &table.pages {
            let own = &mut self.all[page as usize];
            own.users += 1;
            self.idle.remove(&own.released);
        }
        let known = table.indexed * PAGE;
        self.grow(&mut table, tokens).then_some((table, known))
    }

    /// Whether a sequence now has pages for so many tokens. The prefix that has been idle longest makes room.
    pub fn grow(&mut self, table: &mut PageTable, tokens: usize) -> bool {
        while table.pages.len() * PAGE < tokens {
            let Some(page) = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1)) else { return false };
            if let Some(contents) = self.all[page as usize].contents {
                self.index.remove(&contents);
            }
            self.all[page as usize] = Page { users: 1, ..Page::default() };
            table.pages.push(page);
        }
        true
    }

    /// Lets other sequences share the full pages of these tokens, whose keys and values are stored.
    pub fn publish(&mut self, table: &mut PageTable, stored: &[u32]) {
        for (&own, &page) in stored.as_chunks().0.iter().zip(&table.pages).skip(table.indexed) {
            let contents = (table.serial, own);
            let (_, serial) = *self.index.entry(contents).or_insert_with(|| {
                self.all[page as usize].contents = Some(contents);
                self.counter += 1;
                (page, self.counter)
            });
            (table.indexed, table.serial) = (table.indexed + 1, serial);
        }
    }

    /// Takes a sequence's pages back, the last one first, so that a prefix is evicted from its end.
    pub fn release(&mut self, table: &mut PageTable) {
        for page in std::mem::take(table).pages.into_iter().rev() {
            let own = &mut self.all[page as usize];
            own.users -= 1;
            if own.users == 0 && own.contents.is_some() {
                self.counter += 1;
                own.released = self.counter;
                self.idle.insert(self.counter, page);
            } else if own.users == 0 {
                self.empty.push(page);
            }
        }
    }
}
