//! The host memory that a process can still take. Linux would grant more, and then kill the process.

use std::fs::read_to_string;
use std::path::Path;

/// Free memory and swap, or what the limit of a container or a Slurm job leaves if that is less. It is known on Linux.
pub fn free_host_bytes() -> Option<u64> {
    let text = read_to_string("/proc/meminfo").ok()?;
    let free = 1024 * (number_after(&text, "MemAvailable:")? + number_after(&text, "SwapFree:")?);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    Some(
        Path::new(own)
            .ancestors()
            .filter_map(|group| left_in(&Path::new("/sys/fs/cgroup").join(group)))
            .fold(free, u64::min),
    )
}

/// What a cgroup's limit leaves, if it has one. Its page cache does not count, because that is dropped on demand.
fn left_in(group: &Path) -> Option<u64> {
    let limit: u64 = read_to_string(group.join("memory.max")).ok()?.trim().parse().ok()?;
    Some(limit.saturating_sub(number_after(&read_to_string(group.join("memory.stat")).ok()?, "anon ")?))
}

fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::left_in;

    #[test]
    fn a_cgroup_leaves_its_limit_less_its_anonymous_memory() {
        let group = tempfile::tempdir().unwrap();
        std::fs::write(group.path().join("memory.stat"), "inactive_anon 7\nanon 300\nfile 500\n").unwrap();
        for (limit, left) in [("1000\n", Some(700)), ("100\n", Some(0)), ("max\n", None)] {
            std::fs::write(group.path().join("memory.max"), limit).unwrap();
            assert_eq!(left_in(group.path()), left);
        }
    }
}
