//! An engine among the engines of other ranks. While it is alone, none of this does anything.

use bytemuck::Pod;

use super::Engine;
use crate::device::{Collective, Communicator, View};
use crate::types::{DType, Error, Rank, Result};

impl Engine {
    /// Its place among the ranks that it has joined.
    pub fn rank(&self) -> Rank {
        self.connection.as_ref().map_or_else(Rank::default, |(rank, _)| *rank)
    }

    /// Takes a connection to the other ranks.
    pub fn join(&mut self, rank: Rank, communicator: Box<dyn Communicator>) {
        self.connection = Some((rank, communicator));
    }

    /// Starts collectives after the work so far. Later work runs beside them, and must leave their matrices alone until
    /// [`Self::finish_exchange`].
    pub fn start_exchange(&self, collectives: impl IntoIterator<Item = Collective>) -> Result<()> {
        let Some((_, communicator)) = &self.connection else { return Ok(()) };
        let place = |mut collective: Collective| {
            let (is_sum, matrix) = (!matches!(collective, Collective::Broadcast(..)), collective.matrix());
            if is_sum && matrix.dtype != DType::F32 {
                return Err(Error::Internal(format!("ranks cannot sum {matrix:?}")));
            }
            matrix.address = self.locate_copy(matrix, matrix.bytes())?;
            Ok(collective)
        };
        let placed = collectives.into_iter().map(place).collect::<Result<Vec<_>>>()?;
        // SAFETY: the stream lives with the communicator, and each matrix lies in the arena. That is neither replaced nor
        // dropped before the stream has ended.
        unsafe {
            self.device.order_with(communicator.stream(), true)?;
            communicator.start(&placed)
        }
    }

    /// Makes later work wait for the collectives so far.
    pub fn finish_exchange(&self) -> Result<()> {
        // SAFETY: the stream lives with the communicator.
        self.connection.iter().try_for_each(|(_, own)| unsafe { self.device.order_with(own.stream(), false) })
    }

    /// Runs collectives between the work so far and later work.
    pub fn exchange(&self, collectives: impl IntoIterator<Item = Collective>) -> Result<()> {
        self.start_exchange(collectives).and_then(|()| self.finish_exchange())
    }

    /// The values of one rank after another. All give equally many.
    pub fn gather<T: Pod>(&self, own: &[T]) -> Result<Vec<T>> {
        let Some((_, communicator)) = &self.connection else { return Ok(own.to_vec()) };
        Ok(bytemuck::pod_collect_to_vec(&communicator.gather(bytemuck::cast_slice(own))?))
    }

    /// Waits until all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.gather(&[0u8]).map(drop)
    }

    /// The values that rank 0 gives, however many the others do.
    pub fn first_ranks<T: Pod>(&self, own: &[T]) -> Result<Vec<T>> {
        let (count, mut values) = (self.gather(&[own.len()])?[0], own.to_vec());
        values.resize(count, T::zeroed());
        Ok(self.gather(&values)?[..count].to_vec())
    }

    /// An outcome, or a cancellation on all ranks if it is one on any. They can then save their state together.
    pub fn agreed<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(ref error) if !matches!(error, Error::Cancelled) => outcome,
            _ if self.gather(&[u8::from(outcome.is_err())])?.contains(&1) => Err(Error::Cancelled),
            _ => outcome,
        }
    }

    /// A collective that was aborted leaves garbage, which must never reach the host as a result.
    pub(super) fn check_connection(&self) -> Result<()> {
        self.connection.iter().try_for_each(|(_, communicator)| communicator.control().check())
    }
}
