//! The device that models and solvers are written over.
//!
//! A [`Matrix`](crate::types::Matrix) from an [`Arena`] is an offset, so memory is planned before there is any. The
//! [`Engine`] checks each operation once and turns its offsets into addresses; a [`Device`] trusts what it is given.

mod arena;
mod collective;
mod engine;
mod interface;
mod ops;
mod replays;
pub(crate) mod rows;
mod view;

pub use arena::Arena;
pub use collective::{Collective, Communicator, Control, Transport};
pub(crate) use engine::overlap;
pub use engine::{Engine, Recording};
pub use interface::{Device, DeviceInfo};
pub use ops::{Access, Op};
pub(crate) use ops::{Removals, layers_of_runs, obs_prune, packed_level, prune_one_block};
pub use replays::Replays;
pub use view::{Operand, View, gemm};
