//! `quantize --size`.

use crate::support::{Sandbox, number};

const JOB: &str = "quantize --model tiny --calibration text.jsonl --samples 32 --seq-len 128 --force";

#[test]
fn a_mix_fits_closely_and_beats_every_single_type_that_fits() {
    let sandbox = Sandbox::new();
    for (output, file) in [("out --format packed", "out/model.packed.safetensors"), ("out.gguf", "out.gguf")] {
        let run = |flags: String| {
            let kl = number(&sandbox.json(&format!("{JOB} --output {output} {flags}"))["kl"]);
            (sandbox.read(file).len(), kl)
        };
        let singles = ["int3", "int4", "iq4", "int8"].map(|weights| run(format!("--weights {weights}")));
        let (least, most) = (singles[0].0, singles[3].0);
        for size in [1, 4, 8].map(|tenths| least + (most - least) * tenths / 10) {
            let (bytes, kl) = run(format!("--size {size}"));
            assert!(bytes <= size && bytes > size / 50 * 49, "{file}: {bytes} for {size}");
            assert!(singles.iter().all(|own| own.0 > size || kl < own.1), "{file}: {kl} at {size}, {singles:?}");
        }
        let name = output.split(' ').next().unwrap();
        sandbox.succeed(&format!("verify {name}"));
        assert!(number(&sandbox.continue_story(name, "time")["quantized_layers"]) > 0.0);
    }
}

#[test]
fn a_mix_is_tuned_repeats_and_is_found_by_resume() {
    let (sandbox, job) =
        (Sandbox::new(), "quantize --model tiny --size 170kB --samples 8 --seq-len 64 --effort balanced");
    let report = sandbox.json(job);
    assert_eq!((&report["output"], &report["quantization"]["size"]), (&"tiny-mixed".into(), &170_000.into()));
    sandbox.succeed(&format!("{job} --output again"));
    assert!(sandbox.read("again/model.packed.safetensors") == sandbox.read("tiny-mixed/model.packed.safetensors"));
    assert_eq!(sandbox.json(&format!("{job} --resume")), report);
}

#[test]
fn a_size_that_cannot_be_met_is_refused_with_the_least_that_can() {
    let sandbox = Sandbox::new();
    let said = String::from_utf8(sandbox.run(&format!("{JOB} --size 1kB")).stderr).unwrap();
    let least = said.trim().rsplit_once("need ").unwrap().1;
    sandbox.succeed(&format!("{JOB} --size {least} --dry-run"));
    assert!(sandbox.succeed(&format!("{JOB} --size 1GB --dry-run"))[1].contains("no wider layer"));
    sandbox.fail(&format!("{JOB} --size 1MB --format hf"), 2, &["packed and gguf"]);
    sandbox.fail(&format!("{JOB} --size 1MB --weights int4"), 2, &["leave out --weights"]);
}
