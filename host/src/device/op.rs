//! The list of a device's operations. Their arguments and arithmetic are documented with the kernels.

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

macro_rules! operations {
    ($($name:ident($($read:ident),* => $($written:ident),*);)*) => {
        /// One operation with its arguments.
        #[derive(Clone, Copy, Debug)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
        }

        $(impl From<$name> for Op {
            fn from(arguments: $name) -> Self {
                Self::$name(arguments)
            }
        })*

        impl Op {
            /// The name of every operation.
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// This operation's name.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name),)*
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
                    $(Self::$name(op) => {
                        $(visit(stringify!($read), &mut op.$read, Access::Read);)*
                        $(visit(stringify!($written), &mut op.$written, Access::Write);)*
                    })*
                }
            }
        }
    };
}

operations! {
    FisherDiagonal(gradients => fisher);
    FisherAccumulate(gradients => fisher);
    EhapImportance(weights, fisher => scores);
    NmMask24(scores => mask);
    NmMaskGeneric(scores => mask);
    ApplyMask(mask => weights);

    Convert(source => out);
    Fill(=> out);
    ScaleColumns(source, minus, scales => out);
    RowDot(a, b => out);
    MatMul(a, b => out);

    Embed(table, tokens => out);
    RmsNorm(input, gain => out);
    Rope(angles => heads);
    Attention(queries, keys, values => out);
    SwiGlu(gate, up => out);
    CrossEntropy(logits, targets => losses);

    Correlation(lower, scales => out);
    CholeskyTile(=> matrix, inverse, failure);
    SparseGptSweep(factor => weights, errors, mask);
    AdmmProject(dense => state, step, mask);
}
