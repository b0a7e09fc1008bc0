//! A decoder-only language model over the device. Nothing here knows of pruning.
//!
//! `config` turns a config.json into a `spec`. Each kind of sublayer, such as `attention` or `moe`, holds its weights, its
//! activations, and its forward and backward passes in one file. `memory` plans where all of them lie.

// Each module imports only from those above it.
mod spec;

mod config;

mod transfer;
mod workspace;

mod quantized_weight;

mod table;
mod weight;

mod fp8_gradients;
mod head_parts;
mod parameter;
mod rope;

mod host_experts;
mod paged_attention;
mod pass;
mod shared_prefixes;

mod norm;
mod projection;
mod router;

mod attention;
mod decoding_formats;
mod delta_net;
mod latent_attention;
mod mlp;
mod per_layer_embedding;
mod tail;

mod moe;

mod mlp_beside_moe;

mod operator;

mod sublayer;

mod block;
mod embedding;
mod head;

mod loss;
mod memory;

mod checked;

mod gguf;
mod network;
mod tape;

pub use block::Block;
pub use checked::Model;
pub use decoding_formats::DecodingFormats;
pub use embedding::Embedder;
pub use fp8_gradients::Fp8Gradients;
pub use head::Head;
pub use loss::{Loss, LossGradients, LossOptions, Prediction, Target, TokenLoss};
pub use memory::BlockLayout;
pub use network::Network;
pub use paged_attention::{Chunk, KvAccess, PAGE};
pub use parameter::{ExpertRoom, Parameter, Placement};
pub use pass::{Activations, Gradients, Pass};
pub use projection::{Inputs, Projection, holds};
pub(crate) use quantized_weight::{QuantizedWeight, device_bytes};
pub use rope::RopeTables;
pub use shared_prefixes::SharedPrefixes;
pub use spec::{BlockSpec, Layer, MlpSpec, OperatorSpec, ProjectionKind, ProjectionSpec, Spec};
pub use sublayer::Sublayer;
pub use tape::Tape;
pub use transfer::Transfer;
pub use weight::{KernelPolicy, Weight, WeightFormat};
pub use workspace::Workspace;
