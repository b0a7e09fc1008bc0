//! The files beside the weights that travel with a model, so that a copy loads wherever the original did.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use super::{CONFIG, SIDE_FILES, WEIGHTS, cannot_write, has_extension};
use crate::types::{Error, Result};

/// The side files that a model's folder has, by their paths within it.
pub(super) fn side_files(folder: &Path) -> Vec<String> {
    wanted_side_files(folder).into_iter().filter(|name| folder.join(name).is_file()).collect()
}

/// The fixed names, and all that the files which are there name in turn, whether or not the folder has them.
pub(super) fn wanted_side_files(folder: &Path) -> Vec<String> {
    let mut names = Vec::from(SIDE_FILES.map(String::from));
    names.extend(files_in(folder, "additional_chat_templates"));
    let mut next = 0;
    while let Some(file) = names.get(next).map(|name| folder.join(name)) {
        for name in files_named_by(&file).into_iter().chain(module_files(&file)) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        next += 1;
    }
    names
}

/// The Python files that a side file needs: those of a config's `auto_map`, or those that a Python file imports from
/// its own folder.
fn files_named_by(file: &Path) -> BTreeSet<String> {
    let modules: Vec<String> = if has_extension(file, "py") {
        let code = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
        code.lines().flat_map(relative_imports).map(String::from).collect()
    } else if file.file_name().is_some_and(|name| name.to_string_lossy().ends_with("config.json")) {
        let config = super::config::read(file).unwrap_or_default();
        let classes = config.get("auto_map").map(strings_in).unwrap_or_default();
        classes.iter().filter_map(|class| Some(class.rsplit_once('.')?.0.to_owned())).collect()
    } else {
        Vec::new()
    };
    modules.into_iter().filter(|module| is_plain_name(module)).map(|module| module + ".py").collect()
}

/// The modules that a line of Python imports from its own folder.
fn relative_imports(line: &str) -> Vec<&str> {
    let words: Vec<_> = line.split([' ', '\t', ',', '(', ')']).filter(|word| !word.is_empty()).collect();
    match words[..] {
        ["from", ".", "import", ref modules @ ..] => modules.into(),
        ["from" | "import", module, ..] => module.strip_prefix('.').into_iter().collect(),
        _ => Vec::new(),
    }
}

fn strings_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings_in).collect(),
        Value::Object(fields) => fields.values().flat_map(strings_in).collect(),
        _ => Vec::new(),
    }
}

/// The files of the pooling and dense layers that sentence-transformers' `modules.json` lists.
fn module_files(file: &Path) -> Vec<String> {
    let modules: Vec<Value> = match file.ends_with("modules.json") {
        true => super::read_json(file).unwrap_or_default(),
        false => Vec::new(),
    };
    let folders = modules.iter().filter_map(|module| module["path"].as_str());
    let files = |folder: &str| [CONFIG, WEIGHTS, "pytorch_model.bin"].map(|name| format!("{folder}/{name}"));
    folders.filter(|folder| is_plain_name(folder)).flat_map(files).collect()
}

/// Whether a name stays inside the model's folder. An `auto_map` may also name another repository's code.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.contains("--") && name.chars().all(|own| own.is_alphanumeric() || "_-".contains(own))
}

fn files_in(folder: &Path, inner: &str) -> Vec<String> {
    let entries = folder.join(inner).read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(format!("{inner}/{}", entry.file_name().to_str()?))).collect()
}

/// Copies a model's side files. Without a config.json, a folder is not known to be the model's own, and nothing is
/// taken from it.
pub(super) fn copy_side_files(model: &Path, folder: &Path) -> Result<()> {
    for name in side_files(model).into_iter().filter(|_| model.join(CONFIG).is_file()) {
        let (from, to) = (model.join(&name), folder.join(&name));
        // Unlike `fs::copy`, this does not pass on a cache's read-only permissions.
        let bytes =
            fs::read(&from).map_err(|error| Error::Model(format!("cannot read {}: {error}", from.display())))?;
        to.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&to, bytes))
            .map_err(cannot_write(&to))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::relative_imports;

    #[test]
    fn only_imports_from_the_same_folder_count() {
        for (line, modules) in [
            ("from .layers import Block", &["layers"][..]),
            ("    from .layers import (", &["layers"]),
            ("from . import first, second", &["first", "second"]),
            ("from transformers.utils import logging", &[]),
            ("import torch", &[]),
            ("# from .old import Block", &[]),
        ] {
            assert_eq!(relative_imports(line), modules, "{line}");
        }
    }
}
