//! tensorbit-core's flags and files.

use safetensors::Dtype;
use serde_json::{Value, json};
use tb_prune_host::{Pattern, Precision, TbFile};

use crate::support::*;

/// The tensor that an entry of a bundle's index points to.
fn entry(bundle: &[u8], listing: &Value) -> TbFile {
    let length = 4096 + 4 * number(&listing["num_weights"]) as usize + number(&listing["num_mask_bytes"]) as usize;
    TbFile::from_bytes(&bundle[number(&listing["offset"]) as usize..][..length]).unwrap()
}

#[test]
fn its_command_line_runs_twice_and_describes_the_model_truly() {
    let sandbox = Sandbox::new();
    let command = "--model tiny/model.safetensors --sparsity 2:4 --method Magnitude --strategy OneShot --damping 0.01 \
                   --architecture mine --max-seq-len 5 --max-seq-len 77";
    sandbox.succeed(command);
    sandbox.succeed(command);
    let index = index_of(&sandbox.read("output.tb/model.tbm"));
    let config: Value = serde_json::from_slice(&sandbox.read("tiny/config.json")).unwrap();
    assert_eq!([&index["architecture"], &index["config"]["max_seq_len"]], [&json!("mine"), &json!(77)]);
    for (ours, theirs) in
        [("num_layers", "num_hidden_layers"), ("num_kv_heads", "num_key_value_heads"), ("norm_eps", "rms_norm_eps")]
    {
        assert_eq!(index["config"][ours], config[theirs], "{ours}");
    }
    assert!(sandbox.succeed("--version")[0].starts_with("tb-prune v"));
}

#[test]
fn a_bundle_meets_the_engines_demands_at_any_pattern() {
    let sandbox = Sandbox::new();
    for sparsity in ["2:4", "1:4", "4:8", "8:16", "0.5"] {
        sandbox.succeed(&format!("--model tiny --method magnitude --sparsity {sparsity} --exclude *.0.* --format tb"));
        sandbox.succeed("verify output.tb");
        let bundle = sandbox.read("output.tb/model.tbm");
        for listing in index_of(&bundle)["tensors"].as_array().unwrap() {
            let (name, stored) = (listing["name"].as_str().unwrap(), entry(&bundle, listing));
            let (own, weights) =
                (TbFile::read(&sandbox.path(&format!("output.tb/{name}.tb"))).unwrap(), stored.weights::<f32>());
            assert!(listing["dtype"] == "fp32" && listing["shape"].as_array().unwrap().len() == 2, "{listing}");
            assert!(number(&listing["offset"]) % 4.0 == 0.0 && own.weights::<f32>() == weights, "{listing}");
            let is_pruned = name.contains("_proj") && !name.contains(".0.");
            assert_eq!(own.pattern(), sparsity.parse().ok().filter(|_| is_pruned), "{name}");
            if name.contains("_proj") {
                // The engine reads a byte for every four weights, whatever the label says.
                let is_seen = |at: usize| weights[at] == 0.0 || stored.mask()[at / 4] >> (at % 4) & 1 == 1;
                assert!(stored.mask().len() == weights.len() / 4 && (0..weights.len()).all(is_seen), "{name}");
            }
        }
    }
}

#[test]
fn conversion_there_and_back_keeps_every_value() {
    let sandbox = Sandbox::new();
    sandbox.shard();
    sandbox.succeed("--model tiny --method magnitude --output pruned");
    let shards = ["a", "b"].into_iter().flat_map(|shard| sandbox.tensors(&format!("pruned/{shard}.safetensors")));
    let (pruned, score) = (shards.collect::<Tensors>(), sandbox.json("eval pruned --text text.jsonl --windows 2"));
    for (flags, middle) in [("", "folder"), ("--dtype bf16", "one.tbm"), ("--dtype f64 --tbm-only", "wide")] {
        sandbox.succeed(&format!("convert pruned {middle} --format tb {flags}"));
        sandbox.succeed(&format!("verify {middle}"));
        sandbox.succeed(&format!("convert {middle} back --format hf --dtype bf16 --force"));
        assert!(sandbox.tensors("back/model.safetensors") == pruned, "{middle}");
    }
    assert_eq!(sandbox.json("eval folder --text text.jsonl --windows 2"), score);
    sandbox.fail("convert pruned folder", 1, &["--force"]);
    sandbox.fail("convert folder folder --force", 1, &["would replace"]);
}

#[test]
fn odd_names_shapes_and_types_lose_nothing_in_silence() {
    let sandbox = Sandbox::new();
    let floats = |shape: &[usize], first: u8| {
        let bytes = (0..shape.iter().product()).flat_map(|at: usize| (at as f32 + f32::from(first)).to_le_bytes());
        Tensor { dtype: Dtype::F32, shape: shape.into(), bytes: bytes.collect() }
    };
    let mut tensors = Tensors::from(
        [
            ("x/y", floats(&[3], 1)),
            ("x_y", floats(&[3], 2)),
            ("X_Y", floats(&[3, 1], 3)),
            ("../up", floats(&[], 4)),
            ("cube \"é\"", floats(&[2, 3, 4], 5)),
            ("layers.0.w.weight", floats(&[2, 8], 6)),
            ("steps", Tensor { dtype: Dtype::I32, ..floats(&[2], 7) }),
        ]
        .map(|(name, tensor)| (name.to_owned(), tensor)),
    );
    sandbox.save("odd.safetensors", &tensors);
    sandbox.succeed("--model odd.safetensors --method magnitude --format hf --output whole");
    assert_eq!(sandbox.tensors("whole/model.safetensors")["steps"], tensors["steps"]);

    let [_, log] = sandbox.succeed("convert odd.safetensors stored");
    assert!(log.contains("steps: left out"), "{log}");
    assert_eq!(sandbox.list("stored").len(), 7);
    sandbox.succeed("convert stored back");
    tensors.remove("steps");
    assert_eq!(sandbox.tensors("back/model.safetensors"), tensors);
}

#[test]
fn a_value_too_large_for_the_type_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| tensors.get_mut(QUERY).unwrap().bytes[1] = 0x70);
    sandbox.fail("convert tiny out --dtype f16", 1, &[QUERY, "too large for f16"]);
}

#[test]
fn the_mock_tensor_is_one_file_with_exactly_its_pattern() {
    let sandbox = Sandbox::new();
    for (sparsity, strategy) in [("2:4", "OneShot"), ("8:16", "Iterative"), ("3:32", "BlockOBS")] {
        sandbox.succeed(&format!("--mock-size 256 --model tiny --sparsity {sparsity} --strategy {strategy}"));
        let (file, pattern) = (TbFile::read(&sandbox.path("output.tb")).unwrap(), sparsity.parse::<Pattern>().unwrap());
        assert_eq!((file.pattern(), file.precision()), (Some(pattern), Precision::F32));
        for (weights, mask) in file
            .weights::<f32>()
            .chunks(pattern.group() as usize)
            .zip(file.mask().chunks(pattern.group().div_ceil(8) as usize))
        {
            assert_eq!(weights.iter().filter(|&&weight| weight != 0.0).count(), pattern.kept() as usize);
            assert!(
                weights.iter().enumerate().all(|(at, &weight)| (weight != 0.0) == (mask[at / 8] >> (at % 8) & 1 == 1))
            );
        }
        sandbox.succeed("verify output.tb");
    }
    sandbox.fail("--mock-size 0", 1, &["--mock-size"]);
    sandbox.fail("--mock-size 255", 1, &["whole groups"]);
    sandbox.fail("--mock-size -4", 2, &["-4"]);
}

#[test]
fn each_log_level_hides_those_below_it_and_lines_have_times() {
    let sandbox = Sandbox::new();
    let levels = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"];
    // So few weights make a collapse, which is an error, and so little text makes a warning.
    let job = format!("{QUICK} --method magnitude --sparsity 1:32  --force");
    sandbox.write(
        "text.jsonl",
        sandbox.read("text.jsonl").split_inclusive(|&byte| byte == b'\n').next().unwrap().repeat(2),
    );
    for (lowest, level) in levels.iter().enumerate() {
        let log = [job.as_str(), "--model ./none"]
            .map(|job| sandbox.run(&format!("{job} --log-level {level}")).stderr)
            .concat();
        let log = String::from_utf8(log).unwrap();
        assert!(log.lines().all(|line| line.as_bytes()[2] == b':' && &line[8..10] == "Z "), "{log}");
        let seen: Vec<_> = levels.into_iter().filter(|level| log.contains(&format!("Z {level}"))).collect();
        assert_eq!(seen, levels[lowest..], "{log}");
    }
}

#[test]
fn files_of_version_1_open_whole() {
    let sandbox = Sandbox::new();
    let stored = |name: &str| std::fs::read(format!("{ROOT}/tests/fixtures/tb-v1/{name}")).unwrap();
    for name in ["model.tbm", "mock.tb", "model.safetensors"] {
        sandbox.write(&format!("old/{name}"), stored(name));
    }
    sandbox.succeed("convert old/model.tbm back");
    assert_eq!(sandbox.tensors("back/model.safetensors"), sandbox.tensors("old/model.safetensors"));
    assert_eq!(sandbox.json("verify old/model.tbm")["layers"], 2);
    let mock = TbFile::read(&sandbox.path("old/mock.tb")).unwrap();
    assert_eq!(
        (mock.pattern(), mock.precision(), mock.to_bytes()),
        ("8:16".parse().ok(), Precision::Bf16, stored("mock.tb"))
    );
    assert_eq!(mock.weights::<f32>().iter().filter(|weight| (0.1..2.0).contains(&weight.abs())).count(), 32);
}
