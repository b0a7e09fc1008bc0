//! From the names of texts to their files.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::formats::has_extension;
use crate::formats::hub::DatasetFile;
use crate::types::{Error, Observer, Result};

const KINDS: &str = ".txt, .jsonl or .json, with or without .gz, or .parquet";

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Plain,
    Json,
    Parquet,
}

enum Place {
    Disk(PathBuf),
    Hub(DatasetFile),
}

pub struct TextFile {
    pub name: String,
    pub layout: Layout,
    pub is_gzipped: bool,
    place: Place,
}

impl TextFile {
    /// `None` if its name does not end as a text's does.
    fn new(name: &Path, place: Place) -> Option<Self> {
        let is_gzipped = has_extension(name, "gz");
        let inner = if is_gzipped { name.with_extension("") } else { name.into() };
        let layout = match inner.extension()?.to_ascii_lowercase().to_str()? {
            "txt" => Layout::Plain,
            "json" | "jsonl" | "ndjson" => Layout::Json,
            "parquet" if !is_gzipped => Layout::Parquet,
            _ => return None,
        };
        Some(Self { name: name.display().to_string(), layout, is_gzipped, place })
    }

    /// Its path, once it is downloaded.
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

/// In the order of their names, and each folder's in the order of the alphabet.
pub fn find(names: &[PathBuf]) -> Result<Vec<TextFile>> {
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
                    files.extend(files_under(name)?);
                    continue;
                }
                _ => return Err(fail(&"it is neither a file nor a folder; save it as a file")),
            },
        };
        files.push(TextFile::new(name, place).ok_or_else(|| fail(&format_args!("name a file that ends in {KINDS}")))?);
    }
    Ok(files)
}

fn files_under(folder: &Path) -> Result<Vec<TextFile>> {
    let (mut files, walk) = (Vec::new(), WalkDir::new(folder).follow_links(true).sort_by_file_name());
    let is_hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    for entry in walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry)) {
        let entry = entry.map_err(|error| unreadable(folder.display(), error))?;
        if entry.file_type().is_file() {
            files.extend(TextFile::new(entry.path(), Place::Disk(entry.path().into())));
        }
    }
    match files.is_empty() {
        true => Err(unreadable(folder.display(), format_args!("it holds no file that ends in {KINDS}"))),
        false => Ok(files),
    }
}

/// Checks the names of texts, and gives those of their files that are not on the hub.
pub fn local_text_files(names: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let on_disk = |file: TextFile| if let Place::Disk(path) = file.place { Some(path) } else { None };
    Ok(find(names)?.into_iter().filter_map(on_disk).collect())
}
