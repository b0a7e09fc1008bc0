//! The names of things on the hub. They become paths in the cache, so none may lead out of it.

/// `[owner/]name[@revision]`.
pub struct Repository {
    /// The repository's name, without the revision.
    pub id: String,
    pub(super) revision: String,
    pub(super) is_dataset: bool,
}

/// `datasets/owner/name[@revision]/path`.
pub struct DatasetFile {
    pub(super) repository: Repository,
    pub(super) path: String,
}

pub(super) fn is_word(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

impl Repository {
    /// A model's name, or `None` for what can only be a path.
    pub fn parse(text: &str) -> Option<Self> {
        let is_file = |id: &str| [".safetensors", ".json", ".tb", ".tbm"].iter().any(|ending| id.ends_with(ending));
        Self::new(text, false).filter(|repository| !is_file(&repository.id))
    }

    fn new(text: &str, is_dataset: bool) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let is_valid = id.splitn(2, '/').chain(revision.split('/')).all(is_word);
        is_valid.then(|| Self { id: id.into(), revision: revision.into(), is_dataset })
    }

    /// The repository's name, without its owner.
    pub fn name(&self) -> &str {
        self.id.rsplit('/').next().unwrap_or_default()
    }
}

impl DatasetFile {
    /// Parses what follows `hf://`.
    pub fn parse(address: &str) -> Option<Self> {
        let address = address.replace("@~parquet/", "@refs/convert/parquet/");
        let words: Vec<_> = address.strip_prefix("datasets/")?.split('/').collect();
        // A revision such as `name@refs/pr/7` takes two more words. Any other revision spells its slashes as %2F.
        let (name, path) = words.split_at_checked(if words.get(1)?.ends_with("@refs") { 4 } else { 2 })?;
        let repository = Repository::new(&name.join("/").replace("%2F", "/"), true)?;
        let is_plain = |word: &&str| !["", ".", ".."].contains(word) && !word.contains(['\\', ':']);
        (!path.is_empty() && path.iter().all(is_plain)).then(|| Self { repository, path: path.join("/") })
    }
}

#[cfg(test)]
mod tests {
    use super::{DatasetFile, Repository};

    #[test]
    fn paths_are_not_hub_names() {
        let parsed = Repository::parse("Org-1/model_2.5@refs/pr/7").unwrap();
        assert_eq!([&parsed.id, parsed.name(), &parsed.revision], ["Org-1/model_2.5", "model_2.5", "refs/pr/7"]);
        assert_eq!(Repository::parse("gpt2").unwrap().name(), "gpt2");
        for path in ["", "./model", "../model", "/a/b", "a/b/c", "a/", "a/b.safetensors", "a/b@../c", "a b/c"] {
            assert!(Repository::parse(path).is_none(), "{path}");
        }
    }

    #[test]
    fn a_revision_ends_where_a_data_sets_path_starts() {
        for (name, revision) in [
            ("b", "main"),
            ("b@v1", "v1"),
            ("b@refs/pr/7", "refs/pr/7"),
            ("b@my%2Fbranch", "my/branch"),
            ("b@~parquet", "refs/convert/parquet"),
        ] {
            let file = DatasetFile::parse(&format!("datasets/a/{name}/en/x y.txt")).unwrap();
            assert_eq!([file.repository.id, file.repository.revision, file.path], ["a/b", revision, "en/x y.txt"]);
        }
        for address in ["a/b/c.txt", "datasets/a/b", "datasets/a/b/../c.txt", "datasets/a/b//c.txt", "datasets/a"] {
            assert!(DatasetFile::parse(address).is_none(), "{address}");
        }
    }
}
