//! Checks of a caller's arguments.

use crate::types::{Error, Result, Sparsity};

/// Fails unless `what` has as many values as are wanted.
pub fn require_same_length(what: &str, found: usize, wanted: usize) -> Result<()> {
    match found == wanted {
        true => Ok(()),
        false => Err(Error::Usage(format!("{what} has {found} values, but {wanted} are needed"))),
    }
}

/// Fails unless the last dimension of a tensor of this shape is whole groups.
pub fn require_whole_groups(shape: &[usize], sparsity: Sparsity) -> Result<()> {
    match sparsity.checked()?.fits(shape.last().map_or(1, |&width| width as u64)) {
        true => Ok(()),
        false => Err(Error::Usage(format!("the rows of a {shape:?} tensor are not whole groups of {sparsity}"))),
    }
}
