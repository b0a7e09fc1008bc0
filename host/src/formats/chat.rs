//! Renders chats with a model's Jinja template, as transformers does.

mod tojson;

use std::fmt::Write;
use std::path::Path;

use chrono::NaiveDate;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::read_json_text;
use super::tokenizer::config::{TokenizerConfig, token_text};
use crate::types::Result;

/// A placeholder for the user's words, which shows where a template puts them.
const MARK: &str = "tbprunemark";
const NAME: &str = "chat template";

/// A conversation.
pub struct Chat {
    /// Objects that each have a `role`, and a `content` or `tool_calls`.
    pub messages: Vec<Value>,
    /// The schemas of the functions that the model may call.
    pub tools: Option<Vec<Value>>,
}

/// A compiled template, or the reason why it does not compile.
type Compiled = Result<Environment<'static>, String>;

/// The program that turns messages into the text that a model was trained on.
pub struct ChatTemplate {
    default: Compiled,
    /// Some models have a second template for chats with tools.
    tool_use: Option<Compiled>,
    /// The text of each special token, by a name such as `bos_token`.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// Loads the template of the model in a folder, if it has one.
    pub fn of(folder: &Path) -> Option<Self> {
        let config = TokenizerConfig::of(folder);
        let load = |name| Some(compile(&template_source(folder, &config, name)?).map_err(|error| error.to_string()));
        // Templates add these two to strings even where the model has none, which fails on an undefined value.
        let empty = ["bos_token", "eos_token"].map(|name| (name, Some("")));
        let tokens = empty.into_iter().chain(config.named_tokens().map(|(name, entry)| (name, token_text(entry))));
        Some(Self {
            default: load("default")?,
            tool_use: load("tool_use"),
            special_tokens: tokens.map(|(name, text)| (name.into(), text.into())).collect(),
        })
    }

    /// Renders a whole conversation.
    pub fn render(&self, mut chat: Chat) -> Result<String, String> {
        let text = self.try_render(&chat, false).or_else(|why| {
            // A tool call has null content, which many templates add to a string.
            let silent = chat.messages.iter_mut().filter(|message| message["content"].is_null());
            match silent.map(|message| message["content"] = "".into()).count() {
                0 => Err(why),
                _ => self.try_render(&chat, false),
            }
        });
        text.map_err(|why| format!("the model's chat template fails on it ({why}); give plain text"))
    }

    /// Renders messages up to where the model's answer starts. The text holds its own start token, if the model takes one.
    pub fn prompt(&self, messages: &[Value]) -> Result<String, String> {
        self.try_render(&Chat { messages: messages.into(), tools: None }, true)
    }

    /// With `add_generation_prompt`, the text goes on to where the model's next turn starts.
    fn try_render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String, String> {
        let mut context = Value::from(self.special_tokens.clone());
        context["messages"] = json!(chat.messages);
        context["tools"] = json!(chat.tools);
        context["documents"] = Value::Null;
        context["add_generation_prompt"] = add_generation_prompt.into();
        let compiled = self.tool_use.as_ref().filter(|_| chat.tools.is_some()).unwrap_or(&self.default);
        let template = compiled.as_ref()?.get_template(NAME);
        template
            .and_then(|template| template.render(minijinja::value::Serde(context)))
            .map_err(|error| error.to_string())
    }
}

/// The text of a model's `default` template, or of one with another name. A file comes before the config.
pub(super) fn template_source(folder: &Path, config: &TokenizerConfig, name: &str) -> Option<String> {
    let (listed, is_default) = (config.get("chat_template"), name == "default");
    let file =
        if is_default { "chat_template.jinja".into() } else { format!("additional_chat_templates/{name}.jinja") };
    let named = || listed.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
    let in_config = || listed.as_str().filter(|_| is_default).or_else(named).map(String::from);
    read_json_text(&folder.join(file)).ok().or_else(in_config)
}

/// The text of a conversation up to the user's first word: `None` without a template, and an error for one that fails.
pub fn chat_opening(folder: &Path) -> Option<Result<String, String>> {
    Some(ChatTemplate::of(folder)?.prompt(&[json!({"role": "user", "content": MARK})]).and_then(|text| {
        text.split_once(MARK).map(|(opening, _)| opening.into()).ok_or("it leaves out the user's words".into())
    }))
}

/// Compiles a template with the settings, functions and filters of transformers.
fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |why: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, why))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson::tojson);
    // A template is a program, so its number of steps is limited.
    environment.set_fuel(Some(1_000_000));
    // Jinja reads any line ending as LF.
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    // The `generation` tag of transformers only marks the model's turns, so a block that always runs can replace it.
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for opening in ["{% ", "{%- ", "{%", "{%-"] {
            for closing in [" %}", " -%}", "%}", "-%}"] {
                source = source.replace(&[opening, tag, closing].concat(), &[opening, plain, closing].concat());
            }
        }
    }
    environment.add_template_owned(NAME, source)?;
    Ok(environment)
}

/// Formats a fixed date in place of today's, so that the same seed gives the same bytes on any day.
fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let midnight = NaiveDate::from_ymd_opt(2025, 1, 1).unwrap_or_default().and_time(Default::default());
    let mut text = String::new();
    match write!(text, "{}", midnight.format(format)) {
        Ok(()) => Ok(text),
        Err(_) => Err(minijinja::Error::new(ErrorKind::InvalidOperation, format!("{format:?} is no date format"))),
    }
}

#[cfg(test)]
mod tests;
