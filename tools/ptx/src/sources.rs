//! Cuts the kernel crate into units: one file of `ops`, with the files that it imports.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, Group, Spacing, TokenStream, TokenTree};
use sha2::{Digest, Sha256};

use crate::Result;

/// Where the kernel crate's files are in a checkout.
pub const SOURCES: &str = "kernels-rs/src";

/// A kernel source as a crate of its own.
pub struct Unit {
    /// The stem of its file in `ops`.
    pub name: String,
    /// The text of each file of the crate, by its path below [`SOURCES`].
    pub files: BTreeMap<String, String>,
    /// The hash of those files' code. Comments and layout do not count.
    pub digest: [u8; 32],
}

/// Every unit of the crate in `folder`.
pub fn units(folder: &Path) -> Result<Vec<Unit>> {
    let mut files = Vec::new();
    read_folder(folder, "", &mut files)?;
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files.iter().filter(|file| file.is_kernel()).map(|kernel| unit(kernel, &files)).collect()
}

/// Leaves out ops/mod.rs. Each unit gets its own, so a new line in the real one leaves the other kernels fresh.
fn read_folder(folder: &Path, prefix: &str, files: &mut Vec<SourceFile>) -> Result<()> {
    for entry in fs::read_dir(folder).map_err(|error| format!("{}: {error}", folder.display()))? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        let path = format!("{prefix}{name}");
        if entry.path().is_dir() {
            if prefix == "ops/" {
                return Err(format!("{path} is a folder, but ops holds one file for each kernel").into());
            }
            read_folder(&entry.path(), &format!("{path}/"), files)?;
        } else if name.ends_with(".rs") && !name.starts_with('.') && path != "ops/mod.rs" {
            files.push(SourceFile::parse(path, fs::read_to_string(entry.path())?)?);
        }
    }
    Ok(())
}

/// Follows imports from a kernel source. An import that this search misses gives a compile error and never stale PTX,
/// because a file that is not found here is left empty in the unit.
fn unit(kernel: &SourceFile, files: &[SourceFile]) -> Result<Unit> {
    let (mut used, mut unused): (Vec<_>, Vec<_>) =
        files.iter().partition(|file| file.path == kernel.path || file.is_in_every_unit());
    while let Some(index) = unused.iter().position(|file| used.iter().any(|user| user.imports_from(file))) {
        used.push(unused.remove(index));
    }

    let declare = |file: &SourceFile| format!("mod {0}; pub use {0}::*;\n", file.stem());
    let siblings = used.iter().filter(|file| file.is_kernel() && file.path != kernel.path);
    // The modules after the macro lend their types and functions, but emit no entry points.
    let ops = declare(kernel) + "macro_rules! ptx_entry { ($($entry:tt)*) => {} }\n";
    let ops = SourceFile::parse("ops/mod.rs".into(), siblings.fold(ops, |text, file| text + &declare(file)))?;
    used.push(&ops);

    let digest = used.iter().fold(Sha256::new(), |hash, file| hash.chain_update(&file.path).chain_update(file.digest));
    let empty = unused.iter().filter(|file| !file.is_kernel()).map(|file| (file.path.clone(), String::new()));
    let files = used.iter().map(|file| (file.path.clone(), file.text.clone())).chain(empty).collect();
    Ok(Unit { name: kernel.stem().into(), files, digest: digest.finalize().into() })
}

/// A Rust file, as far as its tokens tell.
pub struct SourceFile {
    path: String,
    text: String,
    /// The hash of its tokens, without documentation.
    pub digest: [u8; 32],
    /// The names that it takes from `crate`, `super` or `ops`.
    imports: BTreeSet<String>,
    /// The public items that it defines.
    exports: BTreeSet<String>,
}

impl SourceFile {
    pub fn parse(path: String, text: String) -> Result<Self> {
        let tokens: TokenStream = text.parse().map_err(|_| format!("{path} has an unclosed bracket or literal"))?;
        let mut words = Vec::new();
        flatten(tokens, &mut words);
        let digest = Sha256::digest(words.join(" ")).into();
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let (mut imports, mut exports, mut depth) = (BTreeSet::new(), BTreeSet::new(), 0);
        for start in 0..words.len() {
            match words[start..] {
                ["{", ..] => depth += 1,
                ["}", ..] => depth -= 1,
                ["crate" | "super" | "ops", "::", ..] => imports.extend(first_segments(&words[start + 2..])),
                ["use", ..] if path == "lib.rs" => imports.extend(first_segments(&words[start + 1..])),
                ["pub", "(", _, ")", _, name, ..] | ["pub", _, name, ..] if depth == 0 => {
                    exports.insert(name.to_owned());
                }
                _ => {}
            }
        }
        Ok(Self { path, text, digest, imports, exports })
    }

    fn is_kernel(&self) -> bool {
        self.path.starts_with("ops/")
    }

    fn is_in_every_unit(&self) -> bool {
        self.path == "lib.rs" || (self.path.contains('/') && !self.is_kernel())
    }

    fn stem(&self) -> &str {
        self.path.trim_start_matches("ops/").trim_end_matches(".rs")
    }

    /// A shared file is imported by its module's name, and a kernel also by the types that `ops` re-exports.
    fn imports_from(&self, other: &Self) -> bool {
        self.imports.contains(other.stem()) || (other.is_kernel() && !self.imports.is_disjoint(&other.exports))
    }
}

/// The first segment of a path, or of each path in a list such as `{a::b, c}`.
fn first_segments(words: &[&str]) -> Vec<String> {
    let (mut segments, mut depth) = (Vec::new(), 0);
    for (index, &word) in words.iter().enumerate() {
        match word {
            "{" => depth += 1,
            "}" => depth -= 1,
            _ if index == 0 || (depth == 1 && matches!(words[index - 1], "{" | ",")) => segments.push(word.to_owned()),
            _ => {}
        }
        if depth <= 0 {
            break;
        }
    }
    segments
}

/// Appends each token as a word, and joins the characters of an operator such as `::`.
fn flatten(tokens: TokenStream, words: &mut Vec<String>) {
    let mut is_joined = false;
    for token in tokens {
        match (&token, words.last_mut()) {
            (TokenTree::Group(group), _) if is_documentation(group) => {
                // The `#` or `#!` that opened the attribute goes with it.
                words.pop_if(|word| word == "!");
                words.pop();
            }
            (TokenTree::Group(group), _) => {
                let (open, close) = match group.delimiter() {
                    Delimiter::Brace => ("{", "}"),
                    Delimiter::Bracket => ("[", "]"),
                    Delimiter::Parenthesis | Delimiter::None => ("(", ")"),
                };
                words.push(open.into());
                flatten(group.stream(), words);
                words.push(close.into());
            }
            (TokenTree::Punct(punct), Some(operator)) if is_joined => operator.push(punct.as_char()),
            _ => words.push(token.to_string()),
        }
        is_joined = matches!(token, TokenTree::Punct(punct) if punct.spacing() == Spacing::Joint);
    }
}

/// The lexer gives a documentation comment as the attribute `#[doc = ".."]`.
fn is_documentation(group: &Group) -> bool {
    let opening = group.stream().into_iter().take(2).map(|token| token.to_string());
    group.delimiter() == Delimiter::Bracket && opening.eq(["doc", "="])
}
