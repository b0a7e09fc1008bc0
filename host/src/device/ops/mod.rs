//! The operations of a device, each with its contract and its scalar reference side by side.
//!
//! Arguments and arithmetic are documented with the kernels. A reference is written from that documentation. It shares
//! only the elementary functions and the sampler's noise with its kernel, so that one mistake cannot pass twice.

mod activation;
mod attention;
mod block_obs;
mod checks;
mod convolution;
mod elements;
mod elementwise;
mod experts;
mod fisher;
mod gather;
mod heads;
mod losses;
mod masks;
mod norm;
mod operation;
mod optimizer;
mod positions;
mod products;
mod recurrent;
mod rounding;
mod solvers;

pub use block_obs::{Removals, obs_prune, prune_one_block};
pub use experts::layers_of_runs;
use operation::Operation;
pub use rounding::packed_level;
use tb_kernels::ops::*;

use crate::types::Matrix;

/// What an operation does to one of its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only reads it.
    Read,
    /// Writes it, and may read it.
    Write,
}

/// Defines [`Op`] from the table of operations, with a variant for each line of every section.
macro_rules! define_op {
    ($($section:ident { $($name:ident($($read:ident),* => $($written:ident),*);)* })*) => {
        /// One operation with its arguments.
        #[derive(Clone, Copy, Debug)]
        pub enum Op {
            $($(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*)*
        }

        $($(impl From<$name> for Op {
            fn from(arguments: $name) -> Self {
                Self::$name(arguments)
            }
        })*)*

        impl Op {
            /// The name of every operation.
            pub const NAMES: &[&str] = &[$($(stringify!($name),)*)*];

            /// This operation's name.
            pub fn name(&self) -> &'static str {
                match self {
                    $($(Self::$name(_) => stringify!($name),)*)*
                }
            }

            /// Visits each matrix that was given, with the name of its argument.
            pub fn for_each_matrix(&mut self, mut visit: impl FnMut(&'static str, &mut Matrix, Access)) {
                let mut visit = |name, matrix: &mut Matrix, access| {
                    if matrix.is_present() {
                        visit(name, matrix, access);
                    }
                };
                match self {
                    $($(Self::$name(op) => {
                        $(visit(stringify!($read), &mut op.$read, Access::Read);)*
                        $(visit(stringify!($written), &mut op.$written, Access::Write);)*
                    })*)*
                }
            }

            /// Whether the arguments have the shapes and types that the kernel documents.
            pub(crate) fn is_valid(&self) -> bool {
                match self {
                    $($(Self::$name(op) => Operation::is_valid(op),)*)*
                }
            }

            /// Computes the operation with its scalar reference.
            ///
            /// # Safety
            ///
            /// [`Self::is_valid`] holds, every matrix is allocated in host memory, no output overlaps another
            /// argument, and no other thread uses the matrices during the call.
            pub(crate) unsafe fn run_reference(&self) {
                match *self {
                    // SAFETY: `Operation::reference` has this function's contract.
                    $($(Self::$name(op) => unsafe { Operation::reference(op) },)*)*
                }
            }
        }
    };
}

tb_kernels::with_operations!(define_op);
