//! Text in every form that people bring it in.

use std::io::Write;

use serde_json::{Value, json};
use tb_prune_host::internals::exercise_text_readers;

use crate::support::*;

const TABLES: [&str; 4] = ["snappy", "gzip-groups", "zstd-v2", "plain-pages"];

/// The texts that the tables among the fixtures hold.
fn texts() -> Vec<String> {
    (0..12).map(|count| format!("Once upon a time there were {count} cats.\nThe café was shut.")).collect()
}

fn rows(field: &str) -> Vec<Value> {
    texts().iter().map(|text| json!({ "id": [1, {"text": "]}\\"}], field: text })).collect()
}

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{ROOT}/tests/fixtures/text/{name}")).unwrap()
}

fn table(name: &str) -> Vec<u8> {
    fixture(&format!("{name}.parquet"))
}

fn csv(delimiter: &str) -> String {
    let rows = texts().into_iter().enumerate().map(|(index, text)| format!("{index}{delimiter}\"{text}\"\n"));
    format!("{delimiter}text\n{}", rows.collect::<String>())
}

fn zstd(text: &str) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(text.as_bytes(), ruzstd::encoding::CompressionLevel::Fastest)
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

/// A perplexity that changes with any token of the held-out windows, which follow all the others.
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
fn rows_are_read_as_other_programs_write_them() {
    let (sandbox, rows) = (Sandbox::new(), rows("text"));
    let all = lines(&rows);
    sandbox.write("clean.jsonl", &all);
    let clean = score(&sandbox, "clean.jsonl");
    let numbered =
        |cells: Vec<Value>| cells.into_iter().enumerate().map(|(at, cell)| (at.to_string(), cell)).collect::<Value>();
    let cells: Vec<_> = texts().iter().map(|text| json!([0, text])).collect();
    let halves: Vec<_> = texts().iter().map(|text| json!({"completion": text[9..], "prompt": text[..9]})).collect();
    let odd = r#"{"a": [NaN, -Infinity, 1e999, 123456789012345678901234567890], "title": "cut \ud83d", "id""#;
    let skippable_frame = b"\x50\x2a\x4d\x18\x02\x00\x00\x00ab".to_vec();
    let forms: [(_, Vec<u8>); _] = [
        ("mac.jsonl", all.replace('\n', "\r").into()),
        ("odd.jsonl", (all.replace("{\"id\"", odd) + "{\"text\": NaN}").into()),
        ("list.jsonl", json!(rows).to_string().into()),
        ("halves.jsonl", lines(&halves).into()),
        ("capital.jsonl", lines(&self::rows("Text")).into()),
        ("frames.jsonl.zst", [zstd(&lines(&rows[..5])), skippable_frame, zstd(&lines(&rows[5..]))].concat()),
        ("columns.json", json!({"text": numbered(texts().into_iter().map(Value::from).collect())}).to_string().into()),
        ("index.json", numbered(rows.clone()).to_string().into()),
        ("split.json", json!({"columns": ["id", "text"], "data": cells}).to_string().into()),
        ("table.json", json!({"schema": {}, "data": rows}).to_string().into()),
        ("pandas.csv", csv(",").into()),
        ("excel.CSV", as_on_windows(&format!("sep=;\n;\n{};\n", csv(";"))).into()),
        ("mac.tsv", csv("\t").replace('\n', "\r").into()),
        ("mac.md", texts().join("\n\n").replace('\n', "\r").into()),
    ];
    for (name, bytes) in forms {
        sandbox.write(name, bytes);
        assert_eq!(score(&sandbox, name), clean, "{name}");
    }
    sandbox.write("saved/train/data-00000-of-00001.arrow", fixture("stream.arrow"));
    for name in ["dataset_dict.json", "train/dataset_info.json", "train/state.json"] {
        sandbox.write(&format!("saved/{name}"), "{}");
    }
    assert_eq!(score(&sandbox, "saved"), clean);

    // In a file with LF line ends, a lone CR is text.
    sandbox.write("stray.txt", "Once upon\ra time\nthere was\ra cat.");
    sandbox.write("stray.json", json!(["Once upon\ra time\nthere was\ra cat."]).to_string());
    assert_eq!(score(&sandbox, "stray.txt"), score(&sandbox, "stray.json"));
}

#[test]
fn a_folder_names_the_files_that_it_does_not_read() {
    let sandbox = Sandbox::new();
    for name in ["LICENSE.txt", "README.md", "train.xz"] {
        sandbox.write(&format!("set/{name}"), "Permission is granted to anyone.");
    }
    sandbox.fail("eval tiny --text set", 1, &["holds no file", "train.xz"]);
    sandbox.write("set/notes.md", texts().join("\n\n"));
    let wanted = score(&sandbox, "set/notes.md");
    assert_eq!(score(&sandbox, "set"), wanted);
    sandbox.write("set/train.csv", csv(","));
    assert_eq!(score(&sandbox, "set"), wanted);
    let [_, log] = sandbox.succeed("eval tiny --seq-len 16 --text set");
    assert!(log.contains("not reading set/train.xz, set/notes.md"), "{log}");
}

#[test]
fn text_that_would_be_misread_is_refused() {
    let sandbox = Sandbox::new();
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 9\n", 5);
    for file in ["a.txt", "a.jsonl.gz", "a.parquet"] {
        sandbox.write(file, &pointer);
        sandbox.fail(&format!("eval tiny --text {file}"), 1, &[file, "git lfs pull"]);
    }
    let mut damaged = zstd("Once upon a time");
    *damaged.last_mut().unwrap() ^= 1;
    let cases: [(_, &[u8], _); _] = [
        ("commas.csv", b"id,text\n1,Once\n2,upon, a time\n", "line 3: the row has 3 cells"),
        ("spaces.csv", b"id, text\n1, \"Once\"\n", "spaces after its delimiters"),
        ("title.csv", b"My stories\nid,text\n1,Once\n", "first row does not name the columns"),
        ("lists.json", br#"{"text": ["Once", "upon"]}"#, "orient=\"records\""),
        ("image.jsonl", br#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#, "not text"),
        ("mixed.jsonl", br#"{"prompt": "a", "completion": [{"role": "user", "content": "b"}]}"#, "make them alike"),
        ("damaged.txt.zst", &damaged, "checksum"),
        ("hidden.txt", &damaged, "add .zst"),
        ("cut.arrow", &fixture("stream.arrow")[..1000], "damaged"),
        ("bomb.parquet", &table("bomb"), "over 64 MiB"),
    ];
    for (file, bytes, word) in cases {
        sandbox.write(file, bytes);
        sandbox.fail(&format!("eval tiny --text {file}"), 1, &[file, word]);
    }
}

#[test]
fn every_form_of_chat_reaches_the_template() {
    let sandbox = Sandbox::new();
    let template = "{% if tools %}{{ tools[0].function.name }}!{% endif %}{% for m in messages %}\
                    {{ m.role + ':' + m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}";
    sandbox.write("tiny/chat_template.jinja", template);
    let score_rows = |row: &dyn Fn(&str) -> Value| {
        sandbox.write("rows.jsonl", lines(&texts().iter().map(|text| row(text)).collect::<Vec<_>>()));
        score(&sandbox, "rows.jsonl")
    };
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let wanted = score_rows(&|text| json!(format!("user:{text}assistant:Yes")));
    let sharegpt =
        |text: &str| json!({"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Yes"}]});
    assert_eq!(score_rows(&sharegpt), wanted);
    assert_eq!(
        score_rows(&|text| json!({"prompt": [turn("user", text)], "completion": [turn("assistant", "Yes")]})),
        wanted
    );

    let look = r#"{"function": {"name": "look", "arguments": {"times": 2, "near": true}}}"#;
    let wanted = score_rows(&|text| json!(format!("look!user:{text}assistant:[{look}, {look}]")));
    let call: Value = serde_json::from_str(look).unwrap();
    let with_tools = |text: &str| {
        let parts = [&text[..9], &text[9..]].map(|part| json!({"type": "text", "text": part}));
        let calls = json!({"role": "assistant", "content": null, "tool_calls": [call, call]});
        json!({"messages": [{"role": "user", "content": parts}, calls], "tools": format!("[{look}]")})
    };
    assert_eq!(score_rows(&with_tools), wanted);
    for name in ["tools.parquet", "tools.arrow"] {
        sandbox.write(name, fixture(name));
        assert_eq!(score(&sandbox, name), wanted, "{name}");
    }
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
        ("open.csv", format!("text\n\"{}", "a".repeat(65 << 20)).into(), "over 64 MiB"),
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
    samples.extend(["tools.parquet", "tools.arrow", "stream.arrow"].map(fixture));
    samples.push(zstd(&csv(";")));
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
