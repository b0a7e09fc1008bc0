//! OpenAI's objects for an answer, whole or as a stream of chunks.

use std::sync::Arc;

use axum::response::sse::Event;
use futures_util::stream::{self, Stream, StreamExt};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::choice::{Choice, Piece, Scored};
use super::error::{ApiError, ApiResult};
use super::parameters::Served;
use crate::inference::{Finish, Token};
use crate::types::Result;

/// An answer that is being written. Dropping it cancels its sequences.
pub struct Reply {
    pub served: Arc<Served>,
    pub id: String,
    pub created: u64,
    pub is_chat: bool,
    pub has_logprobs: bool,
    pub prompt_tokens: usize,
    pub choices: Vec<Choice>,
    pub tokens: UnboundedReceiver<(usize, Result<Token>)>,
}

impl Reply {
    /// Waits for all of it.
    pub async fn whole(mut self) -> ApiResult<Value> {
        let mut all = Vec::from_iter(self.choices.iter().map(|_| Piece::default()));
        while let Some((index, piece)) = self.next_piece().await? {
            all[index].extend(piece);
        }
        let choices = all.into_iter().enumerate().map(|(index, piece)| self.choice(index, piece, false));
        let mut reply = self.object(choices.collect::<ApiResult<_>>()?, false);
        reply["usage"] = self.usage();
        Ok(reply)
    }

    /// Its server-sent events. A failure is the last of them, in place of `[DONE]`.
    pub fn events(self, with_usage: bool) -> impl Stream<Item = Event> {
        let event = |value: Value| Event::default().data(value.to_string());
        let role = json!({"role": "assistant", "content": ""});
        let opening = |index| json!({"index": index, "delta": role, "logprobs": null, "finish_reason": null});
        let openings =
            (0..self.choices.len()).filter(|_| self.is_chat).map(|index| self.object(vec![opening(index)], true));
        let openings = Vec::from_iter(openings.map(event));
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            let next = reply.next_piece().await;
            Some(match next.and_then(|next| next.map(|(index, piece)| reply.choice(index, piece, true)).transpose()) {
                Ok(Some(choice)) => (vec![event(reply.object(vec![choice], true))], Some(reply)),
                Ok(None) => {
                    let mut last = reply.object(Vec::new(), true);
                    last["usage"] = reply.usage();
                    (
                        with_usage.then(|| event(last)).into_iter().chain([Event::default().data("[DONE]")]).collect(),
                        None,
                    )
                }
                Err(error) => (vec![event(error.body())], None),
            })
        });
        stream::iter(openings).chain(rest.flat_map(stream::iter))
    }

    /// The next piece of any choice, until all have ended.
    async fn next_piece(&mut self) -> ApiResult<Option<(usize, Piece)>> {
        while !self.choices.iter().all(Choice::is_finished) {
            let (index, token) = self.tokens.recv().await.ok_or_else(ApiError::stopped)?;
            // After a stop string, a few more tokens may be on their way.
            if !self.choices[index].is_finished()
                && let Some(piece) = self.choices[index].push(&self.served.prompts.tokenizer, token?)?
            {
                return Ok(Some((index, piece)));
            }
        }
        Ok(None)
    }

    fn object(&self, choices: Vec<Value>, is_chunk: bool) -> Value {
        let object = match (self.is_chat, is_chunk) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            (false, _) => "text_completion",
        };
        let mut all = json!({"id": self.id, "object": object, "created": self.created, "model": self.served.name});
        all["choices"] = choices.into();
        all
    }

    fn usage(&self) -> Value {
        let (prompt, written) = (self.prompt_tokens, self.choices.iter().map(|own| own.written).sum::<usize>());
        json!({"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written})
    }

    fn choice(&self, index: usize, Piece { text, scored, finish }: Piece, is_chunk: bool) -> ApiResult<Value> {
        let mut choice = match (self.is_chat, is_chunk) {
            (true, true) => json!({"index": index, "delta": {"content": text}}),
            (true, false) => {
                json!({"index": index, "message": {"role": "assistant", "content": text, "refusal": null}})
            }
            (false, _) => json!({"index": index, "text": text}),
        };
        choice["logprobs"] = match (self.has_logprobs, self.is_chat) {
            (true, true) => self.chat_logprobs(&scored)?,
            (true, false) => self.completion_logprobs(&scored)?,
            (false, _) => Value::Null,
        };
        choice["finish_reason"] = json!(finish.map(|own| if own == Finish::Stop { "stop" } else { "length" }));
        Ok(choice)
    }

    fn completion_logprobs(&self, scored: &[Scored]) -> Result<Value> {
        let (text, mut tokens, mut tops) = (|id| self.served.prompts.tokenizer.token_text(id), Vec::new(), Vec::new());
        for Scored { id, logprobs, .. } in scored {
            let mut top = Map::new();
            for (id, logprob) in logprobs.iter().flat_map(|own| own.top.iter().copied().chain([(*id, own.own)])) {
                // Parts of characters all look alike, and the likeliest one keeps the key.
                top.entry(text(id)?).or_insert(logprob.into());
            }
            tokens.push(text(*id)?);
            tops.push(logprobs.is_some().then_some(top));
        }
        let own = Vec::from_iter(scored.iter().map(|token| token.logprobs.as_ref().map(|own| own.own)));
        let offsets = Vec::from_iter(scored.iter().map(|token| token.offset));
        Ok(json!({"tokens": tokens, "token_logprobs": own, "top_logprobs": tops, "text_offset": offsets}))
    }

    fn chat_logprobs(&self, scored: &[Scored]) -> Result<Value> {
        let entry = |&(id, logprob): &(u32, f32)| {
            let text = self.served.prompts.tokenizer.token_text(id)?;
            let bytes = (!text.contains(char::REPLACEMENT_CHARACTER)).then_some(text.as_bytes());
            Ok(json!({"token": text, "logprob": logprob, "bytes": bytes}))
        };
        let mut content = Vec::new();
        for (id, logprobs) in scored.iter().filter_map(|token| Some((token.id, token.logprobs.as_ref()?))) {
            let mut own = entry(&(id, logprobs.own))?;
            own["top_logprobs"] = logprobs.top.iter().map(entry).collect::<Result<_>>()?;
            content.push(own);
        }
        Ok(json!({"content": content, "refusal": null}))
    }
}
