/// Why a job failed. Each message names the thing, the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is invalid, or contradicts another.
    #[error("{0}")]
    Usage(String),
    /// The model is missing, damaged or unsupported.
    #[error("{0}")]
    Model(String),
    /// The calibration or evaluation text cannot be used.
    #[error("{0}")]
    Text(String),
    /// The output cannot be written.
    #[error("{0}")]
    Output(String),
    /// The device is missing, too small, or failed.
    #[error("{0}")]
    Device(String),
    /// The arithmetic broke down on this model and text.
    #[error("{0}")]
    Numerical(String),
    /// The observer asked to stop.
    #[error("cancelled")]
    Cancelled,
    /// A fault of this library.
    #[error("internal error, please report it: {0}")]
    Internal(String),
}

/// The result of anything here that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;
