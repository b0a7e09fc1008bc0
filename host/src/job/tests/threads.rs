//! A transport for ranks that are threads of this process, with their arenas in the host's memory.

use std::collections::BTreeMap;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Condvar, Mutex};

use crate::device::{Collective, Communicator, Control, Transport, View};
use crate::types::{Error, Rank, Result};

pub struct Threads;

/// Each id's hub, by its number.
static HUBS: Mutex<Vec<Arc<Hub>>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Hub {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// For each turn that some rank has yet to read: what each rank has given, and how many have read it.
    turns: BTreeMap<u64, (BTreeMap<u32, Given>, u32)>,
    aborted: Vec<u32>,
}

/// What a rank is doing, and its bytes.
type Given = (String, Vec<u8>);

#[derive(Clone)]
struct Member {
    hub: Arc<Hub>,
    rank: Rank,
    turn: Arc<Mutex<std::ops::RangeFrom<u64>>>,
}

impl Transport for Threads {
    fn new_id(&self) -> Result<Vec<u8>> {
        let mut hubs = HUBS.lock().unwrap();
        hubs.push(Arc::default());
        Ok((hubs.len() - 1).to_le_bytes().into())
    }

    fn connect(&self, id: &[u8], rank: Rank) -> Result<Box<dyn Communicator>> {
        let hub = HUBS.lock().unwrap()[usize::from_le_bytes(id.try_into().unwrap())].clone();
        Ok(Box::new(Member { hub, rank, turn: Arc::new(Mutex::new(0..)) }))
    }
}

impl Member {
    /// Waits for the bytes of all ranks. As with NCCL, only this rank's own abort ends the wait for one that has gone.
    fn meet(&self, doing: String, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        let (turn, mut state) = (self.turn.lock().unwrap().next().unwrap(), self.hub.state.lock().unwrap());
        state.turns.entry(turn).or_default().0.insert(self.rank.index, (doing.clone(), own.into()));
        self.hub.changed.notify_all();
        let is_waiting = |state: &mut State| {
            state.turns[&turn].0.len() < self.rank.count as usize && !state.aborted.contains(&self.rank.index)
        };
        let mut state = self.hub.changed.wait_while(state, is_waiting).unwrap();
        let (given, readers) = state.turns.get_mut(&turn).unwrap();
        let all = Vec::from_iter(given.values().cloned());
        *readers += 1;
        if *readers == self.rank.count {
            state.turns.remove(&turn);
        }
        drop(state);
        self.check()?;
        assert!(
            all.iter().all(|(theirs, bytes)| *theirs == doing && bytes.len() == own.len()),
            "ranks differ in {doing}"
        );
        Ok(all.into_iter().map(|(_, bytes)| bytes).collect())
    }
}

impl Communicator for Member {
    fn stream(&self) -> u64 {
        0
    }

    unsafe fn start(&self, collectives: &[Collective]) -> Result<()> {
        collectives.iter().try_for_each(|&collective| {
            let (matrix, doing, receiver) = match collective {
                Collective::AllReduce(matrix) => (matrix, "an all-reduce".into(), None),
                Collective::Reduce(matrix, root) => (matrix, format!("a reduce to {root}"), Some(root)),
                Collective::Broadcast(matrix, root) => (matrix, format!("a broadcast from {root}"), None),
            };
            let start = with_exposed_provenance_mut(matrix.address as usize);
            // SAFETY: the caller guarantees a contiguous matrix in the arena, which no reference points into.
            let own = unsafe { std::slice::from_raw_parts_mut(start, matrix.bytes()) };
            let all = self.meet(doing, own)?;
            if let Collective::Broadcast(_, root) = collective {
                own.copy_from_slice(&all[root as usize]);
            } else if receiver.is_none_or(|root| root == self.rank.index) {
                let mut sums = vec![0.0; own.len() / 4];
                for values in all.iter().map(|bytes| bytemuck::pod_collect_to_vec::<u8, f32>(bytes)) {
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                }
                own.copy_from_slice(bytemuck::cast_slice::<f32, u8>(&sums));
            }
            Ok(())
        })
    }

    fn gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        Ok(self.meet("a gather".into(), own)?.concat())
    }

    fn control(&self) -> Arc<dyn Control> {
        Arc::new(self.clone())
    }
}

impl Control for Member {
    fn check(&self) -> Result<()> {
        let is_aborted = self.hub.state.lock().unwrap().aborted.contains(&self.rank.index);
        if is_aborted { Err(Error::Device("aborted".into())) } else { Ok(()) }
    }

    fn abort(&self) {
        self.hub.state.lock().unwrap().aborted.push(self.rank.index);
        self.hub.changed.notify_all();
    }
}
