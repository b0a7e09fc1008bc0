//! What users are told when the NVIDIA driver is set up wrongly. A library of the test's own stands in for it.

use std::process::Command;

use crate::support::*;

/// A driver that has this version, or else fails to give one, and whose `cuInit` fails with `$CODE`.
const DRIVER: &str = r#"
#include <stdlib.h>
int cuDriverGetVersion(int *version) { *version = 12040; return atoi(getenv("CODE")) == 34 ? 34 : 0; }
int cuInit(unsigned flags) { return atoi(getenv("CODE")); }
"#;

#[test]
fn each_fault_of_the_setup_has_its_cause_and_a_remedy() {
    let sandbox = Sandbox::new();
    sandbox.write("driver.c", DRIVER);
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"]).current_dir(sandbox.path("."));
    assert!(compile.status().unwrap().success());
    for (code, words) in [
        (34, "`stubs` folder"),
        (46, "exclusive mode"),
        (100, "CUDA_VISIBLE_DEVICES"),
        (221, "libnvidia-ptxjitcompiler"),
        (802, "nvidia-fabricmanager"),
        (803, "different versions"),
        (804, "forward-compatibility"),
        (912, "CUDA error 912"),
    ] {
        let mut job = sandbox.command("--device cuda --dry-run");
        let output = job.env("LD_LIBRARY_PATH", sandbox.path(".")).env("CODE", code.to_string()).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && log.contains(words) && !log.contains("Unknown"), "{code}: {log}");
    }
}
