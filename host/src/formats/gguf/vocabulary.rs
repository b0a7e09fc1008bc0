//! A tokenizer and a chat template in llama.cpp's terms.
//!
//! llama.cpp does not read a tokenizer's rules for splitting text. It has some built in, and a file names one. A wrong
//! name gives wrong tokens without a word, so a tokenizer whose rules are not among those known here is refused.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::container::Entry;
use crate::formats::Tokenizer;
use crate::formats::chat::template_source;
use crate::formats::tokenizer::config::{TokenizerConfig, token_text};
use crate::types::{Error, Result};

// The kinds of tokens.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const ADDED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// What SentencePiece writes for a space.
const SPACE: &str = "▁";
/// The expression of Llama 3 and of Qwen, before and after the digits that make one word.
const AROUND_DIGITS: [&str; 2] =
    [r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|", r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"];
/// The expression of Mistral's Tekken.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// That of Qwen3.5, in which combining marks count as letters.
const QWEN3_5: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The three of DeepSeek-V3. Its file has the characters of a line's end themselves, and not their escapes.
const DEEPSEEK_V3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
];

/// The keys of a tokenizer.
pub struct Vocabulary {
    /// Each under its full name.
    pub metadata: Vec<(String, Entry)>,
    /// How llama.cpp treats some text otherwise than the tokenizer does.
    pub differences: Vec<&'static str>,
}

impl Vocabulary {
    /// That of the model in a folder, whose token table has so many rows. `ends` are the start and the end token of its
    /// config, which count where the tokenizer names none.
    pub fn of(folder: &Path, rows: u64, ends: [Option<u32>; 2]) -> Result<Self> {
        let (tokenizer, config) = (Tokenizer::open(folder, rows)?, TokenizerConfig::of(folder));
        let json = tokenizer.to_json()?;
        let refuse = |why: &str| {
            Error::Model(format!(
                "from a GGUF file, llama.cpp would not give the tokens of {}/tokenizer.json, because {why}; choose \
                 --format hf or packed",
                folder.display()
            ))
        };
        if json["model"]["type"] != "BPE" {
            return Err(refuse("it is not a BPE tokenizer"));
        }
        let (normalizers, splitters) =
            (steps(&json["normalizer"], "normalizers"), steps(&json["pre_tokenizer"], "pretokenizers"));
        let (tokens, kinds) = tokens(&json, rows as usize);
        let merges = json["model"]["merges"].as_array().into_iter().flatten();
        let merges = merges.filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?]));
        let unknown_rule = || refuse("its way to split text is not known to be one of llama.cpp's");
        let mut differences = Vec::new();
        if normalizers.iter().any(|step| step["type"] == "NFC") {
            differences.push("llama.cpp does not bring text into Unicode's NFC, as this tokenizer does");
        }
        let mut keys = if json["model"]["byte_fallback"] == true {
            let adds_space = sentencepiece_prefix(&normalizers, &splitters).ok_or_else(unknown_rule)?;
            vec![
                ("model", Entry::Text("llama".into())),
                ("pre", Entry::Text("default".into())),
                ("scores", Entry::Numbers(scores(&tokens, merges))),
                ("add_space_prefix", Entry::Flag(adds_space)),
            ]
        } else {
            let is_plain = normalizers.iter().all(|step| step["type"] == "NFC");
            let rule = byte_level_rule(&splitters, json["model"]["ignore_merges"] == true).filter(|_| is_plain);
            if rule == Some("tekken") {
                differences.push(
                    "llama.cpp splits words at combining marks, such as Hindi's vowels, and knows only ASCII's \
                     capitals, unlike this tokenizer",
                );
            }
            vec![
                ("model", Entry::Text("gpt2".into())),
                ("pre", Entry::Text(rule.ok_or_else(unknown_rule)?.into())),
                ("merges", Entry::Texts(merges.map(|pair| pair.join(" ")).collect())),
            ]
        };
        let named = |key| Some(tokens.iter().position(|own| Some(own.as_str()) == token_text(config.get(key)))? as u32);
        let (bare, whole) = (tokenizer.encode("a", false)?, tokenizer.encode("a", true)?);
        let opener = whole.first().copied().filter(|_| !whole.starts_with(&bare));
        let ids = [
            ("bos_token_id", opener.or(named("bos_token")).or(ends[0])),
            ("eos_token_id", named("eos_token").or(ends[1])),
            ("unknown_token_id", named("unk_token")),
            ("padding_token_id", named("pad_token")),
        ];
        keys.extend(ids.into_iter().filter_map(|(key, id)| Some((key, Entry::Count(id?)))));
        keys.extend([
            ("add_bos_token", Entry::Flag(opener.is_some())),
            ("add_eos_token", Entry::Flag(!whole.ends_with(&bare))),
            ("token_type", Entry::Integers(kinds)),
            ("tokens", Entry::Texts(tokens)),
        ]);
        let mut metadata: Vec<_> =
            keys.into_iter().map(|(key, entry)| (format!("tokenizer.ggml.{key}"), entry)).collect();
        for (key, name) in [("tokenizer.chat_template", "default"), ("tokenizer.chat_template.tool_use", "tool_use")] {
            metadata.extend(template_source(folder, &config, name).map(|source| (key.into(), Entry::Text(source))));
        }
        Ok(Self { metadata, differences })
    }
}

/// The steps of a normalizer or a pre-tokenizer, which may be missing, or a sequence under `key`.
fn steps<'a>(whole: &'a Value, key: &str) -> Vec<&'a Value> {
    match whole[key].as_array() {
        Some(sequence) => sequence.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter((!whole.is_null()).then_some(whole)),
    }
}

/// The text and the kind of the token of each row of the table. llama.cpp needs one for every row.
fn tokens(json: &Value, rows: usize) -> (Vec<String>, Vec<i32>) {
    let (model, mut all) = (&json["model"], Vec::from_iter((0..rows).map(|id| (format!("[PAD{id}]"), UNUSED))));
    let is_byte = |text: &str| model["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x");
    let ordinary = model["vocab"].as_object().into_iter().flatten();
    let ordinary = ordinary.map(|(text, id)| (id, text.clone(), if is_byte(text) { BYTE } else { NORMAL }));
    let added = json["added_tokens"].as_array().into_iter().flatten().map(|token| {
        let text = token_text(token).unwrap_or_default();
        match token["special"] == true {
            true => (&token["id"], text.into(), if model["unk_token"] == text { UNKNOWN } else { CONTROL }),
            // llama.cpp looks for these in the text before it replaces spaces.
            false if model["byte_fallback"] == true => (&token["id"], text.replace(SPACE, " "), ADDED),
            false => (&token["id"], text.into(), ADDED),
        }
    });
    for (id, text, kind) in ordinary.chain(added) {
        if let Some(token) = id.as_u64().and_then(|id| all.get_mut(id as usize)) {
            *token = (text, kind);
        }
    }
    all.into_iter().unzip()
}

/// SentencePiece first joins the pair whose token has the highest score, as BPE does the pair with the earliest merge.
fn scores<'a>(tokens: &[String], merges: impl Iterator<Item = [&'a str; 2]>) -> Vec<f32> {
    let mut ranks = HashMap::new();
    for (rank, pair) in merges.enumerate() {
        ranks.entry(pair.concat()).or_insert(rank);
    }
    tokens.iter().map(|token| ranks.get(token).map_or(-1e9, |&rank| -(rank as f32))).collect()
}

/// If the steps do what SentencePiece does, whether they put a space before the text.
fn sentencepiece_prefix(normalizers: &[&Value], splitters: &[&Value]) -> Option<bool> {
    let (mut adds_space, mut replaces) = (false, false);
    for step in normalizers.iter().chain(splitters) {
        match step["type"].as_str()? {
            "Prepend" if step["prepend"] == SPACE => adds_space = true,
            "Replace" if step["pattern"]["String"] == " " && step["content"] == SPACE => replaces = true,
            "Metaspace" if step["replacement"] == SPACE && step["split"] == false => {
                (adds_space, replaces) = (step["prepend_scheme"] != "never", true);
            }
            // No space is left to split at.
            "Split" if replaces && step["pattern"]["String"] == " " => {}
            _ => return None,
        }
    }
    replaces.then_some(adds_space)
}

/// llama.cpp's name for the rule of a byte-level tokenizer, which with `ignores_merges` takes a known word whole.
fn byte_level_rule(splitters: &[&Value], ignores_merges: bool) -> Option<&'static str> {
    let (last, before) = splitters.split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return None;
    }
    let digits_of = |step| expression_of(step)?.strip_prefix(AROUND_DIGITS[0])?.strip_suffix(AROUND_DIGITS[1]);
    match (before, last["use_regex"] == true, ignores_merges) {
        ([], true, false) => Some("gpt-2"),
        ([step], true, false) if step["type"] == "Digits" && step["individual_digits"] == true => Some("smollm"),
        ([step], false, false) if expression_of(step)? == QWEN3_5 => Some("qwen35"),
        ([step], false, true) if expression_of(step)? == TEKKEN => Some("tekken"),
        ([step], false, false) if digits_of(step)? == r"\p{N}{1,3}" => Some("dbrx"),
        ([step], false, true) if digits_of(step)? == r"\p{N}{1,3}" => Some("llama-bpe"),
        ([step], false, false) if digits_of(step)? == r"\p{N}" => Some("qwen2"),
        ([_, _, _], false, false) if before.iter().map(|step| expression_of(step)).eq(DEEPSEEK_V3.map(Some)) => {
            Some("deepseek-v3")
        }
        _ => None,
    }
}

/// The expression whose matches a step makes words of. The known ones match all text, so it may drop the rest or keep it.
fn expression_of(step: &Value) -> Option<&str> {
    let way = (step["behavior"].as_str()?, step["invert"].as_bool()?);
    step["pattern"]["Regex"].as_str().filter(|_| matches!(way, ("Isolated", false) | ("Removed", true)))
}
