//! A chat model's template.

use std::path::Path;

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::{read_json, read_json_text};

/// Stands for the user's words.
const MARK: &str = "tbprunemark";

/// The text of a conversation up to the user's first word: `None` without a template, and an error for one that fails.
pub fn chat_opening(folder: &Path) -> Option<Result<String, String>> {
    let config: Value = read_json(&folder.join("tokenizer_config.json")).unwrap_or_default();
    let named =
        || config["chat_template"].as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    let template = read_json_text(&folder.join("chat_template.jinja")).ok();
    let template = template.as_deref().or(config["chat_template"].as_str()).or_else(named)?;
    let token = |key: &str| config[key].get("content").unwrap_or(&config[key]).as_str().unwrap_or_default();
    let context = json!({
        "messages": [{"role": "user", "content": MARK}],
        "add_generation_prompt": true,
        "bos_token": token("bos_token"),
        "eos_token": token("eos_token"),
    });
    Some(render(template, &context).map_err(|error| error.to_string()).and_then(|text| {
        text.split_once(MARK).map(|(opening, _)| opening.into()).ok_or("it leaves out the user's words".into())
    }))
}

/// With the settings of transformers.
fn render(template: &str, context: &Value) -> Result<String, minijinja::Error> {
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
    environment.render_str(template, minijinja::value::Serde(context))
}
