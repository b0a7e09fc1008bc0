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
    Threshold(scores, safe => counts, passed);
    BlockObs(fisher, snapshots, quotas => weights);

    Convert(source => out);
    Split(source => high, low);
    Fill(=> out);
    ScaleColumns(source, minus, scales => out);
    GatherColumns(source, order => out);
    RowDot(a, b => out);
    ColumnDot(a, b => out);
    Gemm(a, b => out);
    Linear(input, weights, indices => out);
    Compress(dense => values, indices);
    AddBias(bias => out);
    GatherRows(table, picks, weights => out);
    Norm(input, gain, bias => out, normalized, scales);
    Rope(angles, positions => heads);
    Attention(queries, keys, values => out, lse);
    Activate(gate, up => out);
    SoftCap(=> logits, gradient);
    CrossEntropy(logits, targets => losses, gradient);
    KvCacheStore(source, positions => cache);
    AttentionDecode(queries, keys, values, positions => out);
    Sample(logits, seeds => tokens);

    EmbedBackward(d_out, firsts, nexts => d_table);
    NormBackward(normalized, scales, gain, d_out => d_input, rounded);
    AttentionBackward(queries, keys, values, out, lse, d_out => d_queries, d_keys, d_values, deltas);
    ActivateBackward(gate, up, d_out => d_gate, d_up);
    KlDivergence(student, teacher => results, gradient);
    BlockError(target => output, rounded, losses);
    MaskStep(gradient => mask, weights, master, momentum, variance);
    OptimizerStep(gradient, mask => weights, master, momentum, variance);

    Correlation(lower, scales => out);
    CholeskyTile(=> matrix, inverse, failure);
    SparseGptSweep(factor => weights, errors, mask);
    AdmmProject(dense => state, step, mask);
    Overlap(scores => out);
    Im2col(images => patches);
    Col2im(patches => images);
}
