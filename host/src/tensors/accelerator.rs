//! A device with a first-fit allocator, for tensors that are created and dropped in any order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::device::{Arena, Engine};
use crate::types::{DType, Matrix, Result};

/// A GPU or the CPU back end, with the memory of the tensors that were copied to it. Clones share both.
#[derive(Clone)]
pub struct Accelerator(Rc<RefCell<Heap>>);

struct Heap {
    engine: Engine,
    capacity: u64,
    /// The end of each live row, by its start.
    taken: BTreeMap<u64, u64>,
}

/// One row of f32 on an accelerator, freed when dropped.
pub(super) struct Allocation {
    pub owner: Accelerator,
    pub row: Matrix,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.owner.0.borrow_mut().taken.remove(&self.row.address);
    }
}

impl Heap {
    /// An arena that starts after the last live row, and one matrix that covers all memory before it.
    fn beyond_taken(&self) -> (Arena, Matrix) {
        let mut arena = Arena::default();
        let taken = arena.matrix(DType::U8, 1, self.taken.values().last().map_or(0, |end| end - Arena::ALIGNMENT));
        (arena, taken)
    }

    /// Grows by doubling. Rows keep their offsets, and their values pass through the host.
    fn make_room(&mut self, bytes: u64) -> Result<()> {
        if bytes <= self.capacity {
            return Ok(());
        }
        let (mut larger, taken) = (Arena::default(), self.beyond_taken().1);
        larger.matrix(DType::U8, 1, (2 * self.capacity).min(self.engine.room() / 2).max(bytes) - Arena::ALIGNMENT);
        self.engine.check_fits(&larger)?;
        let contents: Vec<u8> = if taken.cols > 0 { self.engine.fetch(taken)? } else { Vec::new() };
        self.engine.reserve(&larger)?;
        self.capacity = larger.peak();
        self.engine.upload(taken, &contents)
    }
}

impl Accelerator {
    pub(crate) fn new(engine: Engine) -> Self {
        Self(Rc::new(RefCell::new(Heap { engine, capacity: 0, taken: BTreeMap::new() })))
    }

    /// `cpu` or `cuda:N`.
    pub fn id(&self) -> String {
        self.0.borrow().engine.info().id.clone()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn allocate(&self, count: u64) -> Result<Allocation> {
        let (mut heap, bytes) = (self.0.borrow_mut(), (4 * count).next_multiple_of(Arena::ALIGNMENT));
        let mut address = Arena::ALIGNMENT;
        for (&start, &end) in &heap.taken {
            address = if address + bytes <= start { break } else { end };
        }
        heap.make_room(address + bytes)?;
        heap.taken.insert(address, address + bytes);
        Ok(Allocation {
            owner: self.clone(),
            row: Matrix { address, rows: 1, cols: count, stride: count, dtype: DType::F32 },
        })
    }

    /// Runs `work` with the scratch memory that `lay_out` plans.
    pub(super) fn run<S, T>(
        &self,
        lay_out: impl FnOnce(&mut Arena) -> S,
        work: impl FnOnce(&Engine, S) -> Result<T>,
    ) -> Result<T> {
        let mut heap = self.0.borrow_mut();
        let (mut arena, _) = heap.beyond_taken();
        let scratch = lay_out(&mut arena);
        heap.make_room(arena.peak())?;
        work(&heap.engine, scratch)
    }
}
