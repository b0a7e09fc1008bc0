//! Text in every form that people bring it in.

use std::io::Write;

use serde_json::{Value, json};
use tb_prune_host::internals::exercise_text_readers;

use crate::support::*;

const TABLES: [&str; 4] = ["snappy", "gzip-groups", "zstd-v2", "plain-pages"];

/// Those of the Parquet fixtures.
fn texts() -> Vec<String> {
    (0..12).map(|count| format!("Once upon a time there were {count} cats.\nThe café was shut.")).collect()
}

fn rows(field: &str) -> Vec<Value> {
    texts().iter().map(|text| json!({ "id": [1, {"text": "]}\\"}], field: text })).collect()
}

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn table(name: &str) -> Vec<u8> {
    std::fs::read(format!("{ROOT}/tests/fixtures/text/{name}.parquet")).unwrap()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn as_on_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    as_on_windows(text).encode_utf16().flat_map(order).collect()
}

fn score(sandbox: &Sandbox, text: &str) -> Value {
    sandbox.json(&format!("eval tiny --seq-len 16 --text {text}"))
}

/// It changes with any token of the held-out windows, which follow all the others.
fn calibrated(sandbox: &Sandbox, text: &str) -> Value {
    let job = "--model tiny --method magnitude --include *.0.*q_proj --samples 4 --seq-len 16 --force";
    sandbox.json(&format!("{job} --calibration {text}"))["dense_perplexity"].take()
}

#[test]
fn every_form_of_the_same_rows_gives_the_same_result() {
    let (sandbox, rows) = (Sandbox::new(), rows("text"));
    let (all, first, second) = (lines(&rows), lines(&rows[..5]), lines(&rows[5..]));
    let list = format!("{:#}", json!(rows));
    sandbox.write("clean.jsonl", &all);
    let clean = [score(&sandbox, "clean.jsonl"), calibrated(&sandbox, "clean.jsonl")];
    let mut files: Vec<(String, Vec<u8>)> = TABLES.map(|name| (format!("{name}.parquet"), table(name))).into();
    let forms = [
        ("windows.JSONL", as_on_windows(&format!("\n{first} \t\n{{\"text\": null}}\n{second}\n")).into()),
        ("little.jsonl", utf16(&all, u16::to_le_bytes)),
        ("big.json.GZ", gzip(utf16(&list, u16::to_be_bytes))),
        ("joined.jsonl.gz", [gzip(as_on_windows(&first)), gzip(as_on_windows(second.trim_end()))].concat()),
        ("lines.json", all.into()),
        ("pretty.json", rows.iter().map(|row| format!("{row:#}")).collect::<String>().into()),
        ("list.json", json!(rows).to_string().into()),
        ("strings.json", json!(texts()).to_string().into()),
    ];
    files.extend(forms.map(|(name, bytes)| (name.into(), bytes)));
    files.iter().for_each(|(name, bytes)| sandbox.write(name, bytes));
    sandbox.write("folder/a.jsonl", first);
    sandbox.write("folder/b/c.json.gz", gzip(second));
    sandbox.write("folder/README.md", "No text.");
    sandbox.write("folder/.hidden/d.txt", "No text.");
    sandbox.write("other.jsonl", lines(&self::rows("content")));
    let several = ["folder", "folder/a.jsonl folder/b", "other.jsonl --text-field content"];
    for text in files.iter().map(|(name, _)| name.as_str()).chain(several) {
        assert_eq!([score(&sandbox, text), calibrated(&sandbox, text)], clean, "{text}");
    }
    assert_eq!(score(&sandbox, "folder/a.jsonl --text folder/b"), clean[0]);
    assert_eq!(calibrated(&sandbox, "folder/a.jsonl --calibration folder/b"), clean[1]);
    sandbox.fail("--model tiny --calibration folder --output folder/b --force", 1, &["would replace"]);
}

#[test]
fn each_plain_file_is_a_document() {
    let sandbox = Sandbox::new();
    sandbox.write("rows.jsonl", lines(&rows("text")));
    for (number, text) in texts().iter().enumerate() {
        match number % 3 {
            0 => sandbox.write(&format!("all/{number:02}.txt"), text),
            1 => sandbox.write(&format!("all/{number:02}.TXT"), utf16(text, u16::to_le_bytes)),
            _ => sandbox.write(&format!("all/{number:02}.txt.gz"), gzip(as_on_windows(text))),
        }
    }
    assert_eq!(score(&sandbox, "all"), score(&sandbox, "rows.jsonl"));
    assert_eq!(calibrated(&sandbox, "all"), calibrated(&sandbox, "rows.jsonl"));
}

#[test]
fn chats_go_through_the_models_template() {
    let sandbox = Sandbox::new();
    let chat =
        |text| json!({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "The end."}]});
    let written = |text| json!({"text": format!("<|end|>user: {text}\nassistant: The end.\n")});
    sandbox.write("chats.jsonl", lines(&texts().iter().map(chat).collect::<Vec<_>>()));
    sandbox.write("written.jsonl", lines(&texts().iter().map(written).collect::<Vec<_>>()));
    sandbox.fail("eval tiny --text chats.jsonl", 1, &["chats.jsonl, line 1", "no chat template"]);
    sandbox.write("tiny/chat_template.jinja", "{{ raise_exception('no system turn') }}");
    sandbox.fail("eval tiny --text chats.jsonl", 1, &["chats.jsonl, line 1", "no system turn"]);

    let template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}\
                    {% if add_generation_prompt %}assistant:{% endif %}";
    sandbox.write("tiny/chat_template.jinja", template);
    let wanted = [score(&sandbox, "written.jsonl"), calibrated(&sandbox, "written.jsonl")];
    for name in TABLES {
        sandbox.write("chats.parquet", table(name));
        assert_eq!(score(&sandbox, "chats.parquet --text-field turns"), wanted[0], "{name}");
    }
    // A tokenizer that adds a start token must not add a second one to the template's.
    let mut tokenizer: Value = serde_json::from_slice(&sandbox.read("tiny/tokenizer.json")).unwrap();
    let parts = json!([{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": parts, "pair": parts,
        "special_tokens": {"s": {"id": "s", "ids": [0], "tokens": ["<|end|>"]}}});
    sandbox.write("tiny/tokenizer.json", tokenizer.to_string());
    assert_ne!(score(&sandbox, "written.jsonl"), wanted[0]);
    assert_eq!([score(&sandbox, "chats.jsonl"), calibrated(&sandbox, "chats.jsonl")], wanted);
}

#[test]
fn a_huge_file_is_read_only_as_far_as_it_is_needed() {
    let sandbox = Sandbox::new();
    let sentences = |count: usize| "There was a café. ".repeat(count);
    sandbox.write("short.txt", sentences(200));
    let wanted = [score(&sandbox, "short.txt --windows 9"), calibrated(&sandbox, "short.txt")];
    let row = json!({ "text": sentences(40_000) });
    // Each ends in a fault, which a job that reads on would meet.
    for (file, text) in
        [("line.txt", sentences(80_000)), ("list.json", format!("[{row},{row},")), ("rows.jsonl", lines(&[row]))]
    {
        sandbox.write(file, text + "\0");
        assert_eq!([score(&sandbox, &format!("{file} --windows 9")), calibrated(&sandbox, file)], wanted, "{file}");
        sandbox.fail(&format!("eval tiny --text {file}"), 1, &[file, "not UTF-8"]);
    }
}

#[test]
fn a_long_line_is_not_cut_within_a_character() {
    for start in ["", "a", "aa", "aaa"] {
        assert!(exercise_text_readers(json!([start.to_owned() + &"🐈".repeat(70_000)]).to_string().as_bytes()));
    }
}

#[test]
fn limits_are_named() {
    let sandbox = Sandbox::new();
    let megabytes = |letter: &str, count: usize| gzip(letter.repeat(1 << 20)).repeat(count);
    for (file, bytes, word) in [
        ("deep.json", "[".repeat(100_000).into(), "nested over 64"),
        ("wide.jsonl", format!("[[{}0]]", "0,".repeat(1 << 20)).into(), "million values"),
        ("long.jsonl", format!("\"{}", "a".repeat(65 << 20)).into(), "over 64 MiB"),
        ("long.txt", "a".repeat(65 << 20).into(), "--windows"),
        ("bomb.json.gz", megabytes(" ", 5000), "200 times"),
        ("blank.jsonl", "\"\"\n".repeat(1 << 21).into(), "million rows"),
    ] {
        sandbox.write(file, bytes);
        sandbox.fail(&format!("eval tiny --text {file}"), 1, &[file, word]);
    }
}

#[test]
fn a_table_that_cannot_be_used_says_why() {
    let (sandbox, whole) = (Sandbox::new(), table("snappy"));
    for (bytes, flags, word) in [
        (&whole[..], "--text-field body", "\"id\", \"text\", \"turns\""),
        (&whole[..], "--text-field id", "neither a string"),
        (&whole[..whole.len() - 9], "", "damaged"),
        (&[], "", "damaged"),
        (&table("brotli")[..], "", "snappy, gzip or zstd"),
    ] {
        sandbox.write("bad.parquet", bytes);
        sandbox.fail(&format!("eval tiny --text bad.parquet {flags}"), 1, &["bad.parquet", word]);
    }
}

#[test]
fn no_damage_makes_a_reader_panic() {
    let (mut rng, rows) = (fastrand::Rng::with_seed(6), &rows("text")[..3]);
    let list = format!("{:#}", json!(rows));
    let mut samples =
        vec![lines(rows).into(), json!(texts()).to_string().into(), gzip(&list), utf16(&list, u16::to_le_bytes)];
    samples.push(list.into());
    samples.extend(TABLES.map(table));
    for sample in samples {
        assert!(exercise_text_readers(&sample));
        let mut refused = 0;
        for _ in 0..600 {
            let mut bytes = sample.clone();
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..bytes.len());
                match rng.u8(..5) {
                    0 => _ = bytes.remove(at),
                    1 => bytes[at] = rng.choice(*b"[]{},\"\\\n\x00\xff").unwrap(),
                    2 => bytes[at..].iter_mut().zip(b"\xfe\xff\xff\xff\x0f").for_each(|(byte, huge)| *byte = *huge),
                    _ => bytes[at] ^= 1 << rng.u8(..8),
                }
            }
            refused += u32::from(!exercise_text_readers(&bytes));
        }
        assert!(refused > 60, "{refused}");
    }
}
