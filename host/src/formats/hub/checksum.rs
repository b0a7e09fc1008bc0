//! Checks a file against its ETag. That is the SHA-256 of a file in Git LFS, and the git object id of any other.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::types::{Observer, Result};

/// Whether a file has the hash that its ETag gives. A mirror's ETag that has the form of neither hash proves nothing,
/// and passes. The outer error means that the job was cancelled.
pub fn matches(path: &Path, etag: &str, observer: &dyn Observer) -> Result<io::Result<bool>> {
    let hash = || match etag.len() {
        _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => Ok(etag.into()),
        64 => hex_digest(Sha256::new(), path, observer),
        40 => hex_digest(Sha1::new_with_prefix(format!("blob {}\0", path.metadata()?.len())), path, observer),
        _ => Ok(etag.into()),
    };
    let outcome = hash().map(|hash| hash.eq_ignore_ascii_case(etag));
    observer.stop_if_cancelled().map(|()| outcome)
}

fn hex_digest(mut hasher: impl Digest, path: &Path, observer: &dyn Observer) -> io::Result<String> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 20]);
    while !observer.is_cancelled() {
        match file.read(&mut buffer)? {
            0 => break,
            count => hasher.update(&buffer[..count]),
        }
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
