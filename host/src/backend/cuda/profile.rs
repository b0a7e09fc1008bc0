//! The time that a card spends on each operation and shape, which `TB_PROFILE=FILE` asks for.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::path::Path;

use cust::error::CudaResult;
use cust::event::{Event, EventFlags};
use cust::stream::Stream;

use super::errors::Explain;
use crate::device::Op;
use crate::types::{Error, Result};

/// The launches that may be under way, which are enough to keep the card busy.
const MOST_PENDING: usize = 512;

/// It writes its table when it is dropped.
pub struct Profile {
    file: File,
    /// Launches that have not been read yet, with the events before and after them.
    pending: RefCell<VecDeque<(String, [Event; 2])>>,
    /// The number of launches and their milliseconds, by their label.
    totals: RefCell<HashMap<String, (u64, f64)>>,
}

impl Profile {
    pub fn new(path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|error| {
            Error::Output(format!("cannot write {}, which TB_PROFILE names: {error}", path.display()))
        })?;
        Ok(Self { file, pending: RefCell::default(), totals: RefCell::default() })
    }

    /// Times `launch`, which starts so many of the first operations as it returns.
    pub fn time(&self, stream: &Stream, ops: &[Op], launch: impl FnOnce() -> Result<usize>) -> Result<usize> {
        let now = || Event::new(EventFlags::DEFAULT).and_then(|event| event.record(stream).map(|()| event));
        let (before, count, after) = (now().doing("profiling")?, launch()?, now().doing("profiling")?);
        self.pending.borrow_mut().push_back((label(&ops[..count]), [before, after]));
        self.read_all_but(MOST_PENDING).doing("profiling").map(|()| count)
    }

    fn read_all_but(&self, newest: usize) -> CudaResult<()> {
        let (mut pending, mut totals) = (self.pending.borrow_mut(), self.totals.borrow_mut());
        let count = pending.len().saturating_sub(newest);
        pending.drain(..count).try_for_each(|(label, [before, after])| {
            after.synchronize()?;
            let milliseconds = f64::from(after.elapsed_time_f32(&before)?);
            // A first launch is left out, because it may load its kernel.
            totals.entry(label).and_modify(|own| *own = (own.0 + 1, own.1 + milliseconds)).or_default();
            Ok(())
        })
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        // If the card has failed, that was reported, and the table has the launches before it.
        self.read_all_but(0).ok();
        self.file.write_all(table(self.totals.take()).as_bytes()).ok();
    }
}

/// The names of fused operations, and the first one's matrices.
fn label(ops: &[Op]) -> String {
    let mut label = Vec::from_iter(ops.iter().map(Op::name)).join("+");
    if let Some(mut first) = ops.first().copied() {
        first.for_each_matrix(|name, own, _| _ = write!(label, " {name}={}x{}:{:?}", own.rows, own.cols, own.dtype));
    }
    label
}

/// Tab-separated, with the most time first.
fn table(totals: HashMap<String, (u64, f64)>) -> String {
    let mut rows = Vec::from_iter(totals.into_iter().filter(|(_, (launches, _))| *launches > 0));
    rows.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
    let row = |(label, (launches, milliseconds)): (String, (u64, f64))| {
        format!("{milliseconds:.1}\t{launches}\t{:.1}\t{label}\n", 1e3 * milliseconds / launches as f64)
    };
    ["ms\tlaunches\tµs each\toperation\n".into()].into_iter().chain(rows.into_iter().map(row)).collect()
}

#[cfg(test)]
mod tests {
    use tb_kernels::ops::Fill;

    use super::*;
    use crate::device::Arena;
    use crate::types::DType;

    #[test]
    fn the_table_names_operations_with_their_shapes_and_starts_with_the_slowest() {
        let fill = |rows| Op::from(Fill { out: Arena::default().matrix(DType::F32, rows, 8), value: 0.0 });
        let totals =
            [(label(&[fill(1)]), (4, 1.0)), (label(&[fill(2), fill(3)]), (2, 5.0)), (label(&[fill(4)]), (0, 0.0))];
        let rows = ["5.0\t2\t2500.0\tFill+Fill out=2x8:F32", "1.0\t4\t250.0\tFill out=1x8:F32"];
        assert_eq!(Vec::from_iter(table(totals.into()).lines().skip(1)), rows);
    }
}
