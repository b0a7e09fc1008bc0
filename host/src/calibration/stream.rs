//! Text of any length for training: the files that a job calibrates on, read on from there as far as they are needed.

use std::collections::VecDeque;
use std::path::PathBuf;

use xxhash_rust::xxh3::Xxh3;

use super::windows::{Split, TextSize, Windows};
use crate::formats::{Corpus, Tokenizer};
use crate::model::Model;
use crate::types::{Error, Observer, Result};

/// Text is tokenized so many tokens at a time, whatever is asked for, so that the tokens do not depend on the asking.
const READ_TOKENS: u64 = 1 << 17;

/// A job's files of text.
#[derive(Clone, Copy)]
pub struct TextFiles<'a> {
    pub names: &'a [PathBuf],
    pub field: Option<&'a str>,
    /// The tokens before the held-out ones.
    pub held_out_start: u64,
}

/// The tokens that follow those that a job calibrates on. After the last it starts again. It leaves the held-out ones out.
pub struct TextStream<'a> {
    model: &'a Model<'a>,
    tokenizer: Tokenizer,
    files: TextFiles<'a>,
    sizes: Split<TextSize>,
    observer: &'a dyn Observer,
    /// It is `None` between two passes.
    corpus: Option<Corpus<'a>>,
    ready: VecDeque<u32>,
    hash: Xxh3,
    /// The tokens of the present pass so far, without the held-out ones.
    in_pass: u64,
    /// The tokens of a whole pass, once the first has ended.
    pub pass_tokens: Option<u64>,
}

impl<'a> TextStream<'a> {
    /// Goes on from a job that has windows of these sizes.
    pub fn new(
        model: &'a Model<'a>,
        files: TextFiles<'a>,
        sizes: Split<TextSize>,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let (tokenizer, ready, hash) = (model.tokenizer()?, VecDeque::new(), Xxh3::new());
        Ok(Self { model, tokenizer, files, sizes, observer, corpus: None, ready, hash, in_pass: 0, pass_tokens: None })
    }

    /// The next so many tokens, which must be whole windows.
    pub fn take(&mut self, count: u64) -> Result<Windows> {
        while (self.ready.len() as u64) < count {
            self.read()?;
        }
        let tokens = Vec::from_iter(self.ready.drain(..count as usize));
        self.hash.update(bytemuck::cast_slice(&tokens));
        Ok(Windows { tokens, seq_len: self.sizes.calibration.seq_len }.opened_for(&self.model.spec))
    }

    /// Passes over so many tokens.
    pub fn skip(&mut self, count: u64) -> Result<()> {
        (0..count).step_by(READ_TOKENS as usize).try_for_each(|done| self.take(READ_TOKENS.min(count - done)).map(drop))
    }

    /// A hash of all tokens so far.
    pub fn hash(&self) -> u64 {
        self.hash.digest()
    }

    fn read(&mut self) -> Result<()> {
        let end = self.model.spec.end_token;
        if let Some(corpus) = &mut self.corpus {
            let tokens = self.tokenizer.pack(corpus, end, READ_TOKENS)?;
            self.in_pass += tokens.len() as u64;
            if tokens.is_empty() {
                (self.corpus, self.pass_tokens) = (None, Some(self.in_pass));
            }
            self.ready.extend(tokens);
            return Ok(());
        }
        let (TextFiles { names, field, held_out_start }, Split { calibration, held_out }) = (self.files, self.sizes);
        let corpus = self.corpus.insert(Corpus::open(names, field, &self.model.checkpoint.folder, self.observer)?);
        let used = (calibration.tokens.max(held_out_start) + held_out.tokens) as usize;
        let mut tokens = self.tokenizer.pack(corpus, end, used as u64)?;
        if tokens.len() < used {
            return Err(Error::Text(format!("{} has become shorter while the job ran; start again", corpus.name())));
        }
        tokens.drain(held_out_start as usize..(held_out_start + held_out.tokens) as usize);
        self.ready.extend(&tokens[if self.pass_tokens.is_some() { 0 } else { calibration.tokens as usize }..]);
        self.in_pass = tokens.len() as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::{BUILT_IN_TEXT, Checkpoint, Source};
    use crate::types::Silent;

    #[test]
    fn every_pass_has_all_tokens_but_the_held_out_ones() {
        let source = Source::built_in().unwrap();
        let (checkpoint, names) = (Checkpoint::open(&source.path).unwrap(), [source.path.join(BUILT_IN_TEXT)]);
        let (model, mut corpus) =
            (Model::new(&checkpoint).unwrap(), Corpus::open(&names, None, &source.path, &Silent).unwrap());
        let all = model.tokenizer().unwrap().pack(&mut corpus, model.spec.end_token, u64::MAX).unwrap();
        let [calibration, held_out] = [640, 192].map(|tokens| TextSize { tokens, seq_len: 64 });
        let files = TextFiles { names: &names, field: None, held_out_start: 1280 };
        let open = || TextStream::new(&model, files, Split { calibration, held_out }, &Silent).unwrap();
        let wanted = [&all[640..1280], &all[1472..], &all[..1280], &all[1472..], &all[..100]].concat();

        let (mut whole, mut skipping) = (open(), open());
        assert!(whole.take(wanted.len() as u64).unwrap().tokens == wanted);
        assert_eq!(whole.pass_tokens, Some(all.len() as u64 - 192));
        skipping.skip(wanted.len() as u64 - 128).unwrap();
        assert_eq!(skipping.take(128).unwrap().tokens, wanted[wanted.len() - 128..]);
        assert_eq!(skipping.hash(), whole.hash());
    }
}
