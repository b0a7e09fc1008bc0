//! Resolves the names of texts to files, and tells each file's format from its name.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::decompress::Compression;
use crate::formats::has_extension;
use crate::formats::hub::DatasetFile;
use crate::types::{Error, Level, Observer, Result, Silent};

const KINDS: &str = ".txt, .md, .jsonl, .json, .csv or .tsv, with or without .gz or .zst, or in .parquet or .arrow";
/// Files with these stems describe a data set, and are no part of it.
const DOCUMENTATION: [&str; 7] = ["readme", "license", "licence", "copying", "notice", "changelog", "citation"];
/// The `datasets` library writes these beside its tables.
const METADATA: [&str; 3] = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json"];

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Plain,
    Json,
    Csv,
    Parquet,
    Arrow,
}

enum Place {
    Disk(PathBuf),
    Hub(DatasetFile),
}

pub struct TextFile {
    pub name: String,
    pub layout: Layout,
    pub compression: Option<Compression>,
    is_markdown: bool,
    place: Place,
}

impl TextFile {
    /// Returns `None` if the name has no known extension.
    fn new(name: &Path, place: Place) -> Option<Self> {
        let compression = Compression::ALL.into_iter().find(|kind| has_extension(name, kind.extension()));
        let inner = if compression.is_some() { name.with_extension("") } else { name.into() };
        let layout = match inner.extension()?.to_ascii_lowercase().to_str()? {
            "txt" | "md" => Layout::Plain,
            "json" | "jsonl" | "ndjson" => Layout::Json,
            "csv" | "tsv" => Layout::Csv,
            "parquet" if compression.is_none() => Layout::Parquet,
            "arrow" if compression.is_none() => Layout::Arrow,
            _ => return None,
        };
        Some(Self {
            name: name.display().to_string(),
            layout,
            compression,
            is_markdown: has_extension(&inner, "md"),
            place,
        })
    }

    /// Returns the file's path, after downloading it if it is on the hub.
    pub fn obtain(&self, observer: &dyn Observer) -> Result<PathBuf> {
        match &self.place {
            Place::Disk(path) => Ok(path.clone()),
            Place::Hub(file) => file.fetch(observer),
        }
    }
}

pub fn unreadable(name: impl Display, why: impl Display) -> Error {
    Error::Text(format!("cannot read text from {name}: {why}"))
}

/// Lists the files in the order in which they are named, and those of a folder in alphabetical order.
pub fn find(names: &[PathBuf], observer: &dyn Observer) -> Result<Vec<TextFile>> {
    let mut files = Vec::new();
    for name in names {
        let fail = |why: &dyn Display| unreadable(name.display(), why);
        let place = match name.to_str().and_then(|name| name.strip_prefix("hf://")) {
            Some(address) => Place::Hub(
                DatasetFile::parse(address).ok_or_else(|| fail(&"write hf://datasets/owner/name[@revision]/file"))?,
            ),
            None => match name.metadata().map_err(|error| fail(&error))? {
                about if about.is_file() => Place::Disk(name.clone()),
                about if about.is_dir() => {
                    files.extend(files_under(name, observer)?);
                    continue;
                }
                _ => return Err(fail(&"it is neither a file nor a folder; save it as a file")),
            },
        };
        files.push(TextFile::new(name, place).ok_or_else(|| fail(&format_args!("name a file that ends in {KINDS}")))?);
    }
    Ok(files)
}

fn files_under(folder: &Path, observer: &dyn Observer) -> Result<Vec<TextFile>> {
    let (mut files, mut skipped) = (Vec::new(), Vec::new());
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name();
    let is_hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    for entry in walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry)) {
        let entry = entry.map_err(|error| unreadable(folder.display(), error))?;
        if entry.file_type().is_file() && !describes_the_data(entry.path()) {
            match TextFile::new(entry.path(), Place::Disk(entry.path().into())) {
                Some(file) => files.push(file),
                None => skipped.push(entry.path().display().to_string()),
            }
        }
    }
    // Beside other text, Markdown is most likely its documentation.
    if !files.iter().all(|file| file.is_markdown) {
        skipped.extend(files.extract_if(.., |file| file.is_markdown).map(|file| file.name));
    }
    let more = if skipped.len() > 5 { format!(" and {} more", skipped.len() - 5) } else { String::new() };
    let names = skipped[..skipped.len().min(5)].join(", ") + &more;
    if files.is_empty() {
        let others = if skipped.is_empty() { String::new() } else { format!(", but only {names}") };
        return Err(unreadable(
            folder.display(),
            format_args!("it holds no file of data that ends in {KINDS}{others}"),
        ));
    }
    if !skipped.is_empty() {
        observer.say(Level::Warn, format!("not reading {names}; to use such a file, name it or convert it to .jsonl"));
    }
    Ok(files)
}

/// Whether a file in a folder is a licence, a README or a library's own record.
fn describes_the_data(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let stem = name.strip_suffix(".txt").or(name.strip_suffix(".md")).unwrap_or(&name);
    DOCUMENTATION.contains(&stem)
        || ["license-", "licence-"].iter().any(|start| stem.starts_with(start) && !stem.contains('.'))
        || METADATA.contains(&name.as_str())
        || (name == "state.json" && path.with_file_name(METADATA[0]).exists())
}

/// Checks the names of texts, and returns the paths of those that are not on the hub.
pub fn local_text_files(names: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let on_disk = |file: TextFile| if let Place::Disk(path) = file.place { Some(path) } else { None };
    Ok(find(names, &Silent)?.into_iter().filter_map(on_disk).collect())
}
