//! A process's place among those that run one job together.

use super::{Error, Result};

/// One of several processes that run a job together, each on a GPU of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// From 0. Rank 0 writes the result.
    pub index: u32,
    /// The processes on all machines.
    pub count: u32,
    /// Its place on its own machine, which picks its GPU.
    pub local_index: u32,
    /// The processes on that machine, if the launcher says.
    pub local_count: Option<u32>,
}

impl Default for Rank {
    fn default() -> Self {
        Self::local(0, 1)
    }
}

/// The variables in which `torchrun` and `srun` give the fields of a [`Rank`].
const LAUNCHERS: [[&str; 4]; 2] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""],
];

impl Rank {
    /// One of `count` processes that are all on this machine.
    pub fn local(index: u32, count: u32) -> Self {
        Self { index, count, local_index: index, local_count: Some(count) }
    }

    /// The rank that `torchrun`, or else `srun`, gave this process.
    pub fn from_launcher() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let is_set = |names: &[&str; 4]| names[..2].iter().all(|name| variable(name).is_some());
        let Some([index, count, local_index, local_count]) = LAUNCHERS.into_iter().find(is_set) else {
            let remedy = "start it with `torchrun --no-python` or `srun`, or give --gpus N in its place";
            return Err(Error::Usage(format!("--distributed found no RANK and WORLD_SIZE, nor Slurm's; {remedy}")));
        };
        let number = |name: &str| {
            let text = variable(name).unwrap_or_default();
            text.parse()
                .map_err(|_| Error::Usage(format!("{name} is {text:?}, but --distributed needs a number there")))
        };
        let local_count = number(local_count).ok();
        Ok(Self { index: number(index)?, count: number(count)?, local_index: number(local_index)?, local_count })
    }

    pub(crate) fn is_alone(self) -> bool {
        self.count == 1
    }

    /// Its part of some items, whose number the ranks divide.
    pub(crate) fn share_of<T>(self, items: &[T]) -> &[T] {
        let each = items.len() / self.count as usize;
        &items[self.index as usize * each..][..each]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(variables: &str) -> Result<Rank> {
        Rank::from_variables(|name| {
            Some(variables.split(' ').find_map(|own| own.strip_prefix(name)?.strip_prefix('='))?.into())
        })
    }

    #[test]
    fn torchrun_comes_before_the_srun_that_started_it() {
        let slurm = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1";
        assert_eq!(rank(slurm).unwrap(), Rank { index: 9, count: 16, local_index: 1, local_count: None });
        let both = format!("{slurm} RANK=3 WORLD_SIZE=4 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4");
        assert_eq!(rank(&both).unwrap(), Rank::local(3, 4));
        // A batch script has these, though nothing has started the other tasks.
        assert!(rank("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0").unwrap_err().to_string().contains("srun"));
        assert!(rank("RANK=0 WORLD_SIZE=2").unwrap_err().to_string().contains("LOCAL_RANK"));
    }
}
