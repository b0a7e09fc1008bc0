//! Which PTX an edit makes stale, and which files an update touches. `cargo ptx check` tests the compiler itself.

use tempfile::TempDir;

use super::*;

const NOTHING: [&str; 0] = [];

/// A small kernel crate whose PTX is up to date.
struct Checkout(TempDir);

impl Checkout {
    fn new() -> Self {
        let checkout = Self(tempfile::tempdir().unwrap());
        checkout.write(PINNED_TOOLCHAIN, "1.95");
        checkout.edit("lib.rs", "mod intrinsics; mod matrix; pub mod ops; mod panel; mod tma; pub use matrix::Matrix;");
        checkout.edit("intrinsics/mod.rs", "pub fn lane() {}");
        checkout.edit("matrix.rs", "pub struct Matrix;");
        checkout.edit("panel.rs", "pub fn fill() {}");
        checkout.edit("tma.rs", "use crate::{Matrix, panel::{fill}};");
        checkout.edit("ops/mod.rs", "mod fill; mod gemm; mod linear;");
        checkout.edit("ops/fill.rs", "pub struct Fill;");
        checkout.edit("ops/gemm.rs", "use crate::tma::*; pub struct Gemm;");
        checkout.edit("ops/linear.rs", "pub struct Linear(super::Gemm);");
        checkout.update();
        checkout
    }

    fn write(&self, path: &str, text: &str) {
        store::write(&self.0.path().join(path), text).unwrap();
    }

    fn edit(&self, path: &str, text: &str) {
        self.write(&format!("{SOURCES}/{path}"), text);
    }

    fn append(&self, path: &str, text: &str) {
        self.edit(path, &(fs::read_to_string(self.0.path().join(SOURCES).join(path)).unwrap() + text));
    }

    fn kernels(&self) -> Kernels {
        Kernels::read_from(self.0.path()).unwrap()
    }

    /// The kernel sources that a build would compile.
    fn stale(&self) -> Vec<String> {
        let (kernels, mut modules) = (self.kernels(), self.kernels().modules());
        let mut names: Vec<_> = kernels.committed().load(&mut modules).iter().map(|stale| stale.name.clone()).collect();
        names.dedup();
        names
    }

    /// Updates the PTX with a compiler that copies the kernel's own source, and gives the files that changed.
    fn update(&self) -> Vec<String> {
        let (kernels, mut modules) = (self.kernels(), self.kernels().modules());
        for module in kernels.committed().load(&mut modules) {
            let unit = kernels.units.iter().find(|unit| unit.name == module.name).unwrap();
            module.ptx = unit.files[&format!("ops/{}.rs", unit.name)].clone();
        }
        kernels.committed().save(&modules).unwrap()
    }
}

#[test]
fn an_edit_makes_stale_exactly_the_kernels_that_import_the_file() {
    let checkout = Checkout::new();
    for (path, stale) in [
        ("ops/fill.rs", &["fill"][..]),
        ("ops/linear.rs", &["linear"]),
        ("ops/gemm.rs", &["gemm", "linear"]),
        ("panel.rs", &["gemm", "linear"]),
        ("matrix.rs", &["fill", "gemm", "linear"]),
        ("intrinsics/mod.rs", &["fill", "gemm", "linear"]),
        ("lib.rs", &["fill", "gemm", "linear"]),
    ] {
        assert_eq!(checkout.stale(), NOTHING);
        checkout.append(path, "const ADDED: u32 = 1;");
        assert_eq!(checkout.stale(), stale, "{path}");
        checkout.update();
    }
    checkout.write(PINNED_TOOLCHAIN, "1.96");
    assert_eq!(checkout.stale(), ["fill", "gemm", "linear"]);
}

#[test]
fn the_compiler_sees_no_file_that_the_hash_leaves_out() {
    let kernels = Checkout::new().kernels();
    let with_text = kernels.units[0].files.iter().filter(|(_, text)| !text.is_empty());
    let paths: Vec<_> = with_text.map(|(path, _)| path).collect();
    assert_eq!(paths, ["intrinsics/mod.rs", "lib.rs", "matrix.rs", "ops/fill.rs", "ops/mod.rs"]);
}

#[test]
fn comments_and_layout_change_no_file() {
    let checkout = Checkout::new();
    checkout.edit("matrix.rs", "//! A module.\n\n/// A type.\npub struct /* here */ Matrix; // And here.\n");
    assert_eq!(checkout.stale(), NOTHING);
    assert_eq!(checkout.update(), NOTHING);
}

#[test]
fn code_that_looks_like_a_comment_or_like_layout_counts() {
    let digest = |text: &str| SourceFile::parse("a.rs".into(), text.into()).unwrap().digest;
    assert_ne!(digest(r#"asm!("// entry: 1")"#), digest(r#"asm!("// entry: 2")"#));
    assert_ne!(digest("a && b"), digest("a & &b"));
    assert_ne!(digest("#[inline] fn f() {}"), digest("fn f() {}"));
}

#[test]
fn an_update_rewrites_only_the_ptx_that_changed() {
    let checkout = Checkout::new();
    checkout.append("matrix.rs", "const UNUSED: u32 = 1;");
    assert_eq!(checkout.update(), ["manifest.txt"]);
    checkout.append("ops/fill.rs", "const USED: u32 = 1;");
    assert_eq!(checkout.update(), ["manifest.txt", "sm_80/fill.ptx", "sm_90a/fill.ptx"]);
}

#[test]
fn a_kernel_comes_and_goes_with_its_file() {
    let checkout = Checkout::new();
    let files = ["manifest.txt", "sm_80/rope.ptx", "sm_90a/rope.ptx"];
    let exists = || files.map(|file| checkout.kernels().committed().0.join(file).exists());
    checkout.append("ops/mod.rs", "mod rope;");
    checkout.edit("ops/rope.rs", "pub struct Rope;");
    assert_eq!(checkout.stale(), ["rope"]);
    assert_eq!(checkout.update(), files);
    assert_eq!(exists(), [true; 3]);
    fs::remove_file(checkout.0.path().join(SOURCES).join("ops/rope.rs")).unwrap();
    assert_eq!(checkout.update(), files);
    assert_eq!(exists(), [true, false, false]);
}

#[test]
fn ptx_that_was_edited_or_lost_is_stale() {
    let checkout = Checkout::new();
    checkout.write("kernels-rs/ptx/sm_80/fill.ptx", "edited");
    fs::remove_file(checkout.kernels().committed().0.join("sm_90a/gemm.ptx")).unwrap();
    assert_eq!(checkout.stale(), ["fill", "gemm"]);
}

#[test]
fn fresh_ptx_needs_no_compiler() {
    let checkout = Checkout::new();
    assert_eq!(checkout.kernels().current().unwrap()[0].ptx, "pub struct Fill;");
    assert!(!checkout.0.path().join("target").exists());
}

#[test]
fn two_entries_of_one_name_are_refused() {
    let mut modules = Checkout::new().kernels().modules();
    modules[..2].iter_mut().for_each(|module| module.ptx = ".visible .entry twin(\n".into());
    assert!(refuse_shared_names(&modules).is_ok(), "each architecture has its own names");
    modules[2].ptx = modules[0].ptx.clone();
    let error = refuse_shared_names(&modules).unwrap_err().to_string();
    assert_eq!(error, "fill.rs and gemm.rs both have an entry twin: rename one");
}
