use serde_json::{Value, json};

use super::{Chat, ChatTemplate};

/// Renders a chat with the template in this tokenizer_config.json.
fn render(config: Value, messages: Value, tools: Option<Vec<Value>>) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    ChatTemplate::of(folder.path()).unwrap().render(Chat { messages: serde_json::from_value(messages).unwrap(), tools })
}

#[test]
fn a_prompt_is_one_turn_and_the_opening_of_the_answer() {
    let folder = tempfile::tempdir().unwrap();
    assert!(ChatTemplate::of(folder.path()).is_none());
    let template = "{% for m in messages %}{%- generation %}<{{ m.role }}>\r\n{{ m.content }}{%endgeneration%}\
                    {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let prompt = ChatTemplate::of(folder.path()).unwrap().prompt(&[json!({"role": "user", "content": "a < b"})]);
    assert_eq!(prompt.unwrap(), "<user>\na < b<assistant>");
}

/// The expected strings are what transformers 5 renders, apart from the fixed date.
#[test]
fn expressions_render_as_in_transformers() {
    let messages = json!([{"role": "user", "content": "1 < 2 & 'é' 🐈", "n": [1.5, {}, [null, true]]}]);
    for (expression, wanted) in [
        ("messages[0] | tojson", r#"{"role": "user", "content": "1 < 2 & 'é' 🐈", "n": [1.5, {}, [null, true]]}"#),
        ("messages[0].n | tojson(indent=2)", "[\n  1.5,\n  {},\n  [\n    null,\n    true\n  ]\n]"),
        (
            "messages[0] | tojson(separators=(',', ':'), sort_keys=true)",
            r#"{"content":"1 < 2 & 'é' 🐈","n":[1.5,{},[null,true]],"role":"user"}"#,
        ),
        ("messages[0].content | tojson(ensure_ascii=true)", r#""1 < 2 & '\u00e9' \ud83d\udc08""#),
        ("tools is none and documents is none and sep_token is undefined", "True"),
        ("pad_token + unk_token + image_token", "<pad><unk><image>"),
        ("strftime_now('%d %b %Y, %A %B %-d %H:%M')", "01 Jan 2025, Wednesday January 1 00:00"),
    ] {
        let config = json!({"chat_template": format!("{{{{ {expression} }}}}"), "pad_token": "<pad>", "sep_token": null,
            "unk_token": {"content": "<unk>"}, "extra_special_tokens": {"image_token": "<image>"}});
        assert_eq!(render(config, messages.clone(), None).unwrap(), wanted, "{expression}");
    }
    assert!(render(json!({"chat_template": "{{ strftime_now('%!') }}"}), messages, None).unwrap_err().contains("%!"));
}

#[test]
fn tools_choose_their_template_and_a_call_needs_no_content() {
    let config = json!({"chat_template": [
        {"name": "default", "template": "{{ messages[0].role + ':' + messages[0].content }}"},
        {"name": "tool_use", "template": "{{ tools[0].name }}"},
    ]});
    let call = json!([{"role": "assistant", "content": null, "tool_calls": []}]);
    assert_eq!(render(config.clone(), call.clone(), None).unwrap(), "assistant:");
    assert_eq!(render(config, call, Some(vec![json!({"name": "look"})])).unwrap(), "look");
}
