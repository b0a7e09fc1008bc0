//! The thread pool that commands run on.

/// Runs a whole command on a thread of the pool, where handing work to the others needs no allocation and no wake-up.
pub fn in_pool<T: Send>(command: impl FnOnce() -> T + Send) -> T {
    rayon::scope(|_| command())
}
