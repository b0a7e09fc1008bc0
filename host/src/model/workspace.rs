//! Device memory that blocks of different shapes use in turn.

use super::spec::{Half, Spec, SublayerSpec};
use crate::device::{Arena, View};
use crate::types::{DType, Matrix};

/// A region of the arena that is as large as the largest of several layouts.
///
/// A user lays its matrices out in the region whenever it needs them, with the function that the region was sized by.
/// That takes no allocation, and gives the same places each time.
#[derive(Clone, Copy)]
pub struct Workspace {
    start: u64,
    end: u64,
}

impl Workspace {
    /// Plans a region in which `lay_out` fits for each of `users`.
    pub fn new<U, T>(
        arena: &mut Arena,
        users: impl IntoIterator<Item = U>,
        lay_out: impl Fn(&mut Arena, U) -> T,
    ) -> Self {
        Self::of_bytes(arena, Self::bytes(users, lay_out))
    }

    /// The size of a region in which `lay_out` fits for each of `users`.
    pub fn bytes<U, T>(users: impl IntoIterator<Item = U>, lay_out: impl Fn(&mut Arena, U) -> T) -> u64 {
        let bytes_of = |user| {
            let mut trial = Arena::default();
            lay_out(&mut trial, user);
            trial.peak() - Arena::ALIGNMENT
        };
        users.into_iter().map(bytes_of).max().unwrap_or(0)
    }

    /// Plans a region of this size.
    pub fn of_bytes(arena: &mut Arena, bytes: u64) -> Self {
        let start = arena.matrix(DType::U8, 1, bytes).address;
        Self { start, end: start.saturating_add(bytes) }
    }

    /// The region of a matrix that an arena has placed.
    pub(super) fn within(matrix: Matrix) -> Self {
        Self { start: matrix.address, end: (matrix.address + matrix.bytes() as u64).next_multiple_of(Arena::ALIGNMENT) }
    }

    /// Lays matrices out from the start of the region. A layout that overruns it is the caller's fault, and panics.
    pub fn lay_out<T>(self, lay_out: impl FnOnce(&mut Arena) -> T) -> T {
        let mut arena = Arena::default();
        arena.matrix(DType::U8, 1, self.start - Arena::ALIGNMENT);
        let matrices = lay_out(&mut arena);
        assert!(arena.peak() <= self.end, "a layout ends at {}, past its workspace's {}", arena.peak(), self.end);
        matrices
    }
}

/// One workspace for the mixers of all blocks, and another for their feed-forward networks.
#[derive(Clone, Copy)]
pub(super) struct BlockWorkspace {
    mixer: Workspace,
    ffn: Workspace,
}

impl BlockWorkspace {
    pub fn new<T>(arena: &mut Arena, spec: &Spec, lay_out: impl Fn(&mut Arena, &SublayerSpec) -> T) -> Self {
        Self {
            mixer: Workspace::new(arena, spec.blocks.iter().map(|block| &block.mixer), &lay_out),
            ffn: Workspace::new(arena, spec.blocks.iter().map(|block| &block.ffn), &lay_out),
        }
    }

    pub fn of(self, half: Half) -> Workspace {
        match half {
            Half::Mixer => self.mixer,
            Half::Ffn => self.ffn,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(arena: &mut Arena, values: u64) -> u64 {
        arena.matrix(DType::F32, 1, values).address
    }

    #[test]
    fn users_share_a_region_that_holds_the_largest() {
        let mut arena = Arena::default();
        row(&mut arena, 1);
        let workspace = Workspace::new(&mut arena, [10, 200, 64], row);
        assert_eq!([10, 200].map(|values| workspace.lay_out(|arena| row(arena, values))), [512; 2]);
        assert_eq!(row(&mut arena, 1), 512 + 1024);
    }

    #[test]
    #[should_panic = "past its workspace"]
    fn a_layout_that_was_not_planned_for_is_caught() {
        Workspace::new(&mut Arena::default(), [64], row).lay_out(|arena| row(arena, 65));
    }
}
