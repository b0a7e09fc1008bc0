use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CHUNK_BYTES, Corpus, Tokenizer};
use crate::formats::{BUILT_IN_TEXT, TOKENIZER, builtin, read_json};
use crate::types::Silent;

/// The number of tokens in the built-in tokenizer.
const KNOWN: u32 = 767;

/// The built-in model, with some top-level keys of its tokenizer.json replaced.
fn model_with(changes: &Value) -> TempDir {
    let folder = builtin::unpack().unwrap();
    let mut tokenizer: Value = read_json(&folder.path().join(TOKENIZER)).unwrap();
    tokenizer.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(folder.path().join(TOKENIZER), tokenizer.to_string()).unwrap();
    folder
}

#[test]
fn a_long_text_gets_the_ids_that_it_would_get_whole() {
    let special = json!({"SpecialToken": {"id": "s", "type_id": 0}});
    let parts = json!([special, {"Sequence": {"id": "A", "type_id": 0}}, special]);
    // This tokenizer frames a text with special tokens and a space, and groups digits in threes from the left.
    let framing = json!({
        "normalizer": {"type": "Prepend", "prepend": " "},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": r"\d{1,3}"}, "behavior": "Isolated", "invert": false},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}]},
        "post_processor": {"type": "TemplateProcessing", "single": parts, "pair": parts,
            "special_tokens": {"s": {"id": "s", "ids": [0], "tokens": ["<|end|>"]}}},
    });
    for changes in [json!({}), framing] {
        let folder = model_with(&changes);
        let stories = std::fs::read_to_string(folder.path().join(BUILT_IN_TEXT)).unwrap().replace('\n', " é🐈 ");
        let prose = |bytes: usize| stories.chars().cycle().take(bytes).collect::<String>();
        // A word of 300 KB lies across the end of the first chunk.
        let text =
            prose(CHUNK_BYTES - 150_000) + &"l".repeat(300_001) + &"1234567".repeat(999) + &prose(CHUNK_BYTES * 5 / 4);
        let path = [folder.path().join("long.txt")];
        std::fs::write(&path[0], &text).unwrap();
        let tokenizer = Tokenizer::open(folder.path(), KNOWN.into()).unwrap();
        let corpus = || Corpus::open(&path, None, folder.path(), &Silent).unwrap();
        let whole = tokenizer.encode(&text, true).unwrap();
        assert!(tokenizer.join(&mut corpus(), u64::MAX).unwrap() == whole);
        let most = whole.len() - 5000;
        assert!(tokenizer.pack(&mut corpus(), None, most as u64).unwrap()[..most] == whole[..most]);
    }
}

#[test]
fn tokens_that_only_the_other_files_list_are_single_tokens() {
    let entry = |text: &str| json!({"content": text, "special": true, "rstrip": text == "<turn>"});
    let decoder = json!({"768": entry("<done>"), "767": entry("<turn>"), "769": entry("<beyond>")});
    let modern = vec![("tokenizer_config.json", json!({"added_tokens_decoder": decoder, "eos_token": "<done>"}))];
    let older = vec![
        ("added_tokens.json", json!({"<turn>": 767})),
        ("special_tokens_map.json", json!({"eos_token": {"content": "<done>"}, "pad_token": "<beyond>"})),
    ];
    for (files, text) in [(modern, "<turn>  <done>"), (older, "<turn><done>")] {
        let folder = builtin::unpack().unwrap();
        files.iter().for_each(|(name, json)| std::fs::write(folder.path().join(name), json.to_string()).unwrap());
        let tokenizer = Tokenizer::open(folder.path(), u64::from(KNOWN) + 2).unwrap();
        assert_eq!(tokenizer.encode(text, false).unwrap(), [KNOWN, KNOWN + 1]);
        assert_eq!(tokenizer.end_token(), Some(KNOWN + 1));
        assert!(tokenizer.encode("<beyond>", false).unwrap().len() > 1);
    }
}

#[test]
fn a_malformed_tokenizer_is_an_error_that_names_it() {
    let missing = json!([{"SpecialToken": {"id": "missing", "type_id": 0}}]);
    for changes in [
        json!({"normalizer": {"type": "Precompiled", "precompiled_charsmap": null}}),
        json!({"post_processor": {"type": "TemplateProcessing", "single": missing, "pair": missing, "special_tokens": {}}}),
    ] {
        let folder = model_with(&changes);
        let ids = Tokenizer::open(folder.path(), KNOWN.into()).and_then(|tokenizer| tokenizer.encode("a", true));
        assert!(ids.unwrap_err().to_string().contains(TOKENIZER), "{changes}");
    }
}
