//! A GPU in software, so that kernels can be tested, and stepped through, on any machine.
//!
//! The threads of a block are coroutines that run in turn, each as far as its next barrier or warp instruction.
//! Shared memory starts as NaN and is bounds-checked, and an asynchronous copy lands only when it is waited for. So a
//! missing barrier or wait gives a wrong result, and a barrier that some threads never reach is a panic.

use core::cell::RefCell;
use core::ptr::null;
use std::collections::VecDeque;
use std::vec;
use std::vec::Vec;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::Kernel;

const LANES: usize = 32;
const MOST_EXCHANGED_WORDS: usize = 9;
const STACK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Ready,
    AtWarpBarrier,
    AtBlockBarrier,
    Finished,
}

#[derive(Clone)]
struct Thread {
    yielder: *const Yielder<(), Status>,
    /// Two sets, used in turn: a lane may offer its next words before the others have read its last.
    offered: [[u32; MOST_EXCHANGED_WORDS]; 2],
    exchanges: usize,
    open_copies: Vec<(u32, u32)>,
    committed_copies: VecDeque<Vec<(u32, u32)>>,
}

#[derive(Default)]
struct Block {
    index: u32,
    running: usize,
    threads: Vec<Thread>,
    shared: Vec<u32>,
}

std::thread_local! {
    static BLOCK: RefCell<Block> = RefCell::default();
}

/// Runs a kernel over its whole grid, on host memory.
///
/// # Safety
///
/// That of [`Kernel::run`].
pub unsafe fn launch<K: Kernel + 'static>(kernel: &K) {
    let kernel = *kernel;
    let new_stack = |_| DefaultStack::new(STACK_BYTES).expect("memory for a simulated thread's stack");
    let mut stacks: Vec<_> = (0..K::THREADS).map(new_stack).collect();
    let thread = Thread {
        yielder: null(),
        offered: Default::default(),
        exchanges: 0,
        open_copies: Vec::new(),
        committed_copies: VecDeque::new(),
    };
    for index in 0..kernel.blocks() as u32 {
        let shared = vec![u32::MAX; K::SHARED_BYTES as usize / 4];
        BLOCK.set(Block { index, running: 0, threads: vec![thread.clone(); stacks.len()], shared });
        let start = |stack| {
            Coroutine::with_stack(stack, move |yielder, ()| {
                this_thread(|thread| thread.yielder = yielder);
                kernel.run();
            })
        };
        let mut threads: Vec<_> = stacks.drain(..).map(start).collect();
        schedule(&mut threads, K::NAME);
        stacks.extend(threads.into_iter().map(Coroutine::into_stack));
    }
}

/// Runs each warp as far as it can go alone, so that warps drift as far apart as the barriers allow.
fn schedule(threads: &mut [Coroutine<(), Status, ()>], name: &str) {
    let mut statuses = vec![Status::Ready; threads.len()];
    let release = |group: &mut [Status], barrier| {
        let met =
            group.contains(&barrier) && group.iter().all(|&status| status == barrier || status == Status::Finished);
        group.iter_mut().filter(|status| met && **status == barrier).for_each(|status| *status = Status::Ready);
        met
    };
    loop {
        for (warp, lanes) in statuses.chunks_mut(LANES).enumerate() {
            loop {
                for (lane, status) in lanes.iter_mut().enumerate().filter(|(_, status)| **status == Status::Ready) {
                    BLOCK.with_borrow_mut(|block| block.running = warp * LANES + lane);
                    *status = match threads[warp * LANES + lane].resume(()) {
                        CoroutineResult::Yield(status) => status,
                        CoroutineResult::Return(()) => Status::Finished,
                    };
                }
                if !release(lanes, Status::AtWarpBarrier) {
                    break;
                }
            }
        }
        if !release(&mut statuses, Status::AtBlockBarrier) {
            let finished = statuses.iter().all(|&status| status == Status::Finished);
            return assert!(finished, "{name}: the lanes of a warp wait at different barriers");
        }
    }
}

fn this_thread<T>(action: impl FnOnce(&mut Thread) -> T) -> T {
    BLOCK.with_borrow_mut(|block| action(&mut block.threads[block.running]))
}

/// # Safety
///
/// A simulated thread calls it, within [`launch`].
unsafe fn pause(status: Status) {
    (*this_thread(|thread| thread.yielder)).suspend(status);
}

#[doc(hidden)]
pub fn thread_index() -> u32 {
    BLOCK.with_borrow(|block| block.running as u32)
}

#[doc(hidden)]
pub fn block_index() -> u32 {
    BLOCK.with_borrow(|block| block.index)
}

/// # Safety
///
/// A simulated thread calls it, within [`launch`].
#[doc(hidden)]
pub unsafe fn sync_block() {
    pause(Status::AtBlockBarrier);
}

#[doc(hidden)]
pub fn cp_async_commit() {
    this_thread(|thread| thread.committed_copies.push_back(core::mem::take(&mut thread.open_copies)));
}

/// Waits for the whole warp, and gives the `words` of each of its lanes.
///
/// # Safety
///
/// A simulated thread calls it, within [`launch`].
pub(crate) unsafe fn exchange<const N: usize>(words: [u32; N]) -> [[u32; N]; LANES] {
    let set = this_thread(|thread| {
        thread.exchanges += 1;
        thread.offered[thread.exchanges % 2][..N].copy_from_slice(&words);
        thread.exchanges % 2
    });
    pause(Status::AtWarpBarrier);
    BLOCK.with_borrow(|block| {
        let warp = &block.threads[block.running / LANES * LANES..];
        core::array::from_fn(|lane| core::array::from_fn(|word| warp[lane].offered[set][word]))
    })
}

pub(crate) fn shared_word<T>(address: u32, action: impl FnOnce(&mut u32) -> T) -> T {
    assert!(address.is_multiple_of(4), "a GPU faults on this misaligned access");
    BLOCK.with_borrow_mut(|block| action(&mut block.shared[address as usize / 4]))
}

/// Until the copy is waited for, its destination holds neither the old value nor the new.
pub(crate) fn store_later(address: u32, value: u32) {
    shared_word(address, |word| *word = u32::MAX);
    this_thread(|thread| thread.open_copies.push((address, value)));
}

pub(crate) fn land_copies(pending: usize) {
    while let Some(group) =
        this_thread(
            |thread| {
                if thread.committed_copies.len() > pending { thread.committed_copies.pop_front() } else { None }
            },
        )
    {
        group.into_iter().for_each(|(address, value)| shared_word(address, |word| *word = value));
    }
}
