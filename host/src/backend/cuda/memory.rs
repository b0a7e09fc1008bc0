//! How much of a card's memory an arena may take.

/// Left to the driver, which loads kernels after the arena has been allocated.
const DRIVER_BYTES: u64 = 256 << 20;
/// Left to a desktop or to the host's own programs, whose needs grow while a job runs.
const NEIGHBOUR_BYTES: u64 = 1 << 30;

/// What a card says of its memory.
#[derive(Clone, Copy)]
pub struct CardMemory {
    /// As `cuMemGetInfo` gives it.
    pub free: u64,
    /// Whether the card has no memory of its own, as on Jetson and DGX Spark.
    pub is_unified: bool,
    pub drives_display: bool,
}

impl CardMemory {
    /// With unified memory the driver counts the page cache as taken, although the system gives that up on demand. A
    /// model that was just read would then leave nothing, so the host's own figure is used.
    pub fn usable(self, free_on_host: Option<u64>) -> u64 {
        let free = free_on_host.filter(|_| self.is_unified).unwrap_or(self.free);
        free.saturating_sub(DRIVER_BYTES + if self.is_unified || self.drives_display { NEIGHBOUR_BYTES } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_desktop_is_left_more_and_unified_memory_goes_by_the_host() {
        let usable = |is_unified, drives_display, host| {
            CardMemory { free: 4096 << 20, is_unified, drives_display }.usable(host) >> 20
        };
        assert_eq!(usable(false, false, Some(100 << 30)), 3840);
        assert_eq!(usable(false, true, Some(100 << 30)), 2816);
        assert_eq!(usable(true, false, Some(100 << 30)), 101_120);
        assert_eq!(usable(true, false, None), 2816);
    }
}
