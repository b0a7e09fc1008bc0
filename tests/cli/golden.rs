//! Against files that tensorbit-core 0.2.0 wrote. They are not ours to ship, so `TB_GOLDEN` names their folder.

use std::path::PathBuf;

use tb_prune_host::TbFile;

use crate::support::*;

const SIZES: &str =
    "--hidden-size 16 --num-heads 2 --num-kv-heads 1 --intermediate-size 32 --vocab-size 16 --max-seq-len 64";

fn golden(name: &str) -> PathBuf {
    std::path::absolute(std::env::var("TB_GOLDEN").expect("TB_GOLDEN names a folder")).unwrap().join(name)
}

/// Each tensor's name and `.tb` bytes, in the order of a bundle's index.
fn entries(bundle: &[u8]) -> Vec<(String, &[u8])> {
    let entry = |listing: &serde_json::Value| {
        let [offset, weights, mask] =
            ["offset", "num_weights", "num_mask_bytes"].map(|key| number(&listing[key]) as usize);
        (listing["name"].as_str().unwrap().to_owned(), &bundle[offset..][..4096 + 4 * weights + mask])
    };
    index_of(bundle)["tensors"].as_array().unwrap().iter().map(entry).collect()
}

#[test]
#[ignore = "needs tensorbit-core's files in TB_GOLDEN"]
fn every_file_loads_and_is_written_back_the_same() {
    let sandbox = Sandbox::new();
    for folder in ["magnitude-2of4", "magnitude-4of8", "ehap-2of4", "ehap-iterative-2of4", "ehap-blockobs-2of4"] {
        let bundle = std::fs::read(golden(folder).join("model.tbm")).unwrap();
        sandbox.write("in.tbm", &bundle);
        sandbox.succeed("convert in.tbm out --format tb --force");
        assert_eq!(entries(&bundle).len(), 12);
        for (name, bytes) in entries(&bundle) {
            let file = TbFile::from_bytes(bytes).unwrap();
            let pruned = file.pattern().map(|pattern| (pattern, file.mask().to_vec()));
            assert!(
                TbFile::new(&file.weights::<f32>(), file.precision(), pruned).unwrap().to_bytes() == bytes,
                "{name}"
            );
            assert!(sandbox.read(&format!("out/{name}.tb")) == bytes, "{folder}/{name}");
        }
        if folder.ends_with("2of4") {
            assert!(entries(&sandbox.read("out/model.tbm")) == entries(&bundle), "{folder}");
        }
    }
}

#[test]
#[ignore = "needs tensorbit-core's files in TB_GOLDEN"]
fn its_commands_keep_the_weights_that_it_kept() {
    let sandbox = Sandbox::new();
    sandbox.write("tiny.safetensors", std::fs::read(golden("tiny.safetensors")).unwrap());
    for (folder, flags) in [
        ("magnitude-2of4", "--sparsity 2:4 --method Magnitude"),
        ("magnitude-4of8", "--sparsity 4:8 --method Magnitude"),
        ("ehap-2of4", "--sparsity 2:4 --method EHAP"),
        ("ehap-iterative-2of4", "--sparsity 2:4 --strategy Iterative"),
    ] {
        sandbox.succeed(&format!("--model tiny.safetensors {SIZES} {flags} --output {folder}"));
        let bundles =
            [sandbox.read(&format!("{folder}/model.tbm")), std::fs::read(golden(folder).join("model.tbm")).unwrap()];
        for (name, theirs) in entries(&bundles[1]).into_iter().filter(|(name, _)| name.contains("_proj")) {
            let ours = sandbox.read(&format!("{folder}/{name}.tb"));
            assert!(ours.len() == theirs.len() && ours[..4096] == theirs[..4096], "{folder}/{name}");
            let [ours, theirs] = [&ours[..], theirs].map(|bytes| TbFile::from_bytes(bytes).unwrap());
            let (pattern, weights) = (ours.pattern().unwrap(), [&ours, &theirs].map(TbFile::weights::<f32>));
            for (group, golden) in weights[1].chunks(pattern.group() as usize).enumerate() {
                let own = &weights[0][group * golden.len()..];
                let is_full = golden.iter().filter(|&&weight| weight != 0.0).count() == pattern.kept() as usize;
                let is_equal = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || (*a == 0.0 && !is_full);
                assert!(golden.iter().zip(own).all(is_equal), "{folder}/{name}, group {group}");
                assert!(!is_full || ours.mask()[group] == theirs.mask()[group], "{folder}/{name}, group {group}");
            }
        }
        let [ours, mut theirs] = bundles.each_ref().map(|bundle| index_of(bundle));
        theirs["config"]["num_layers"] = 1.into();
        assert_eq!([&ours["config"], &ours["architecture"]], [&theirs["config"], &theirs["architecture"]]);
        for listing in theirs["tensors"].as_array().unwrap() {
            let own = ours["tensors"].as_array().unwrap().iter().find(|own| own["name"] == listing["name"]).unwrap();
            // At 4:8 the bundle is labelled as the engine needs it, and the tensors' own files as they are.
            let is_labelled_alike = folder.ends_with("2of4") && listing["name"].as_str().unwrap().contains("_proj");
            let keys = ["shape", "dtype", "num_weights", "nm_n", "nm_m", "num_mask_bytes"];
            assert!(keys[..if is_labelled_alike { 6 } else { 3 }].iter().all(|key| own[key] == listing[key]), "{own}");
        }
    }
}

#[test]
#[ignore = "needs tensorbit-core's files in TB_GOLDEN"]
fn the_mock_tensor_has_its_header_and_its_values() {
    let sandbox = Sandbox::new();
    sandbox.succeed("--mock-size 256 --sparsity 2:4 --output mock.tb");
    let [ours, theirs] = [sandbox.read("mock.tb"), std::fs::read(golden("mock-256.tb")).unwrap()];
    assert!(ours.len() == 5184 && ours[..4096] == theirs[..4096]);
    let [ours, theirs] = [ours, theirs].map(|bytes| TbFile::from_bytes(&bytes).unwrap().weights::<f32>());
    let both: Vec<_> = ours.iter().zip(&theirs).filter(|(ours, theirs)| *ours * *theirs != 0.0).collect();
    assert!(both.len() > 64 && both.iter().all(|(ours, theirs)| (*ours - *theirs).abs() < 1e-6));
}
