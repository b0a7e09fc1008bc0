//! The packed format.

use serde_json::{Value, json};

use crate::support::*;

const PACKED: &str = "packed/model.packed.safetensors";

#[test]
fn it_is_smaller_converts_without_loss_and_every_command_reads_it() {
    let sandbox = Sandbox::new();
    sandbox.succeed(&format!("{QUICK} --output plain"));
    let report = sandbox.json(&format!("{QUICK} --output packed --format packed"));
    let (plain, packed) = (sandbox.tensors("plain/model.safetensors"), sandbox.tensors(PACKED));
    let size = |part: &str| packed[&format!("{QUERY}.{part}")].bytes.len();
    assert_eq!(16 * (size("values") + size("indices")), 9 * plain[QUERY].bytes.len());
    assert_eq!(report["sizes"]["output_bytes"], sandbox.json("inspect plain")["packed_bytes"]);

    sandbox.succeed("convert packed back");
    assert!(sandbox.tensors("back/model.safetensors") == plain);
    sandbox.succeed("convert plain again --format packed");
    assert!(sandbox.tensors("again/model.packed.safetensors") == packed);
    for command in
        ["eval @ --text text.jsonl --windows 2", "verify @", "--model @ --method magnitude --sparsity 1:4 --dry-run"]
    {
        let [mut first, mut second] = ["plain", "packed"].map(|name| sandbox.json(&command.replace('@', name)));
        for key in ["model", "output", "estimate"] {
            (first[key], second[key]) = (Value::Null, Value::Null);
        }
        assert_eq!(first, second, "{command}");
    }
}

#[test]
fn shards_other_patterns_and_types_and_negative_zeros_come_back() {
    for (sparsity, dtype) in [("4:8", "f32"), ("3:16", "f16"), ("1:2", "bf16")] {
        let sandbox = Sandbox::new();
        sandbox.shard();
        sandbox
            .succeed(&format!("--model tiny --method magnitude --sparsity {sparsity} --dtype {dtype} --output plain"));
        let mut tensors = sandbox.tensors("plain/b.safetensors");
        let (wanted, query) = (tensors[QUERY].values(), tensors.get_mut(QUERY).unwrap());
        query.store(query.dtype, wanted.iter().map(|&value| if value == 0.0 { -0.0 } else { value }).collect());
        sandbox.save("plain/b.safetensors", &tensors);
        sandbox.succeed("convert plain packed --format packed");
        assert!(sandbox.read("packed/b.packed.safetensors").len() < sandbox.read("plain/b.safetensors").len());
        sandbox.succeed("convert packed back");
        assert!(sandbox.tensors("back/a.safetensors") == sandbox.tensors("plain/a.safetensors"));
        assert_eq!(sandbox.tensors("back/b.safetensors")[QUERY].values(), wanted);
        assert_eq!(
            sandbox.read("back/model.safetensors.index.json"),
            sandbox.read("plain/model.safetensors.index.json")
        );
    }
}

#[test]
fn a_dense_model_is_said_to_get_no_smaller() {
    assert!(Sandbox::new().succeed("convert tiny packed --format packed")[1].contains("no smaller"));
}

#[test]
fn damage_and_later_versions_are_named() {
    let sandbox = Sandbox::new();
    sandbox.succeed("--model tiny --method magnitude --format packed --output packed");
    let whole = sandbox.read(PACKED);
    let replaced = |old: &str, new: &str| {
        let at = whole.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        [&whole[..at], new.as_bytes(), &whole[at + old.len()..]].concat()
    };
    for (bytes, word) in [
        (replaced(r#"version\":1"#, r#"version\":3"#), "upgrade"),
        (replaced("2:4", "1:4"), "do not fit"),
        (replaced(".values", ".valuez"), "lacks"),
        ([&whole[..whole.len() - 1], &[0xff]].concat(), "do not rise"),
        (whole[..whole.len() - 1].into(), "truncated"),
    ] {
        sandbox.write(PACKED, bytes);
        sandbox.fail("verify packed", 1, &["model.packed.safetensors", word]);
    }
}

#[test]
fn a_model_of_version_1_opens_whole() {
    let (sandbox, fixture) =
        (Sandbox::new(), |name: &str| std::fs::read(format!("{ROOT}/tests/fixtures/packed-v1/{name}")).unwrap());
    sandbox.write(PACKED, fixture("model.packed.safetensors"));
    sandbox.write("wanted.safetensors", fixture("unpacked.safetensors"));
    sandbox.succeed("convert packed back");
    assert!(sandbox.tensors("back/model.safetensors") == sandbox.tensors("wanted.safetensors"));
    let patterns: Vec<_> = sandbox.json("inspect packed")["tensors"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| own["pattern"].clone())
        .collect();
    assert!([json!("2:4"), json!("3:8"), Value::Null].iter().all(|pattern| patterns.contains(pattern)), "{patterns:?}");
}
