//! A chat model's template.

use std::path::Path;

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::{read_json, read_json_text};
use crate::types::{Error, Result};

/// Stands for the user's words.
const MARK: &str = "tbprunemark";
const NAME: &str = "chat template";

/// The program that turns messages into the text that a model was trained on.
pub struct ChatTemplate {
    /// Or why it does not compile.
    environment: Result<Environment<'static>, String>,
    start_token: String,
    end_token: String,
}

impl ChatTemplate {
    /// That of the model in a folder, if it has one.
    pub fn of(folder: &Path) -> Option<Self> {
        let config: Value = read_json(&folder.join("tokenizer_config.json")).unwrap_or_default();
        let listed = &config["chat_template"];
        let named = || listed.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
        let source = read_json_text(&folder.join("chat_template.jinja")).ok();
        let source = source.as_deref().or(listed.as_str()).or_else(named)?;
        let token = |key: &str| config[key].get("content").unwrap_or(&config[key]).as_str().unwrap_or_default().into();
        Some(Self {
            environment: compile(source).map_err(|error| error.to_string()),
            start_token: token("bos_token"),
            end_token: token("eos_token"),
        })
    }

    /// With `invites_answer`, the text goes on to where the model's next turn starts.
    pub fn render(&self, messages: &[Value], invites_answer: bool) -> Result<String, String> {
        self.try_render(messages, invites_answer)
            .map_err(|why| format!("the model's chat template fails on it ({why}); give plain text"))
    }

    fn try_render(&self, messages: &[Value], invites_answer: bool) -> Result<String, String> {
        let context = json!({
            "messages": messages,
            "add_generation_prompt": invites_answer,
            "bos_token": self.start_token,
            "eos_token": self.end_token,
        });
        let template = self.environment.as_ref()?.get_template(NAME);
        template
            .and_then(|template| template.render(minijinja::value::Serde(context)))
            .map_err(|error| error.to_string())
    }
}

fn user_turn(text: &str) -> [Value; 1] {
    [json!({"role": "user", "content": text})]
}

/// The text of a conversation up to the user's first word: `None` without a template, and an error for one that fails.
pub fn chat_opening(folder: &Path) -> Option<Result<String, String>> {
    Some(ChatTemplate::of(folder)?.try_render(&user_turn(MARK), true).and_then(|text| {
        text.split_once(MARK).map(|(opening, _)| opening.into()).ok_or("it leaves out the user's words".into())
    }))
}

/// One turn of the user's, up to where the answer starts. It holds its own start token, if the model takes one.
pub fn chat_prompt(folder: &Path, user_text: &str) -> Result<String> {
    let missing = || format!("the model in {} has no chat template; leave out --chat", folder.display());
    let template = ChatTemplate::of(folder).ok_or_else(|| Error::Model(missing()))?;
    template.try_render(&user_turn(user_text), true).map_err(|why| {
        Error::Model(format!("the chat template in {} fails ({why}); leave out --chat", folder.display()))
    })
}

/// With the settings of transformers.
fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |why: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, why))
    });
    // A fixed date, so that the same seed gives the same bytes on any day.
    environment.add_function("strftime_now", |_: String| "01 Jan 2025");
    // A template is a program, and must end.
    environment.set_fuel(Some(1_000_000));
    // transformers' own tag, which only marks the model's turns.
    let mut source = source.to_owned();
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for opening in ["{% ", "{%- "] {
            for closing in [" %}", " -%}"] {
                source = source.replace(&[opening, tag, closing].concat(), &[opening, plain, closing].concat());
            }
        }
    }
    environment.add_template_owned(NAME, source)?;
    Ok(environment)
}

#[cfg(test)]
mod tests {
    use super::chat_prompt;

    #[test]
    fn a_prompt_is_one_turn_and_the_opening_of_the_answer() {
        let folder = tempfile::tempdir().unwrap();
        assert!(chat_prompt(folder.path(), "Hi").unwrap_err().to_string().contains("no chat template"));
        let template = "{% for m in messages %}{%- generation %}<{{ m.role }}>{{ m.content }}{% endgeneration %}\
                        {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        assert_eq!(chat_prompt(folder.path(), "a < b").unwrap(), "<user>a < b<assistant>");
    }
}
