//! The readers of `.tb` and `.tbm`, on seeded good and damaged files.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tb_prune_host::internals::exercise_readers;
use tb_prune_host::{Pattern, Precision, TbFile};

const TENSOR: &[u8] = include_bytes!("../fixtures/tb-v1/mock.tb");
const BUNDLE: &[u8] = include_bytes!("../fixtures/tb-v1/model.tbm");

/// The places of the bytes that mean something: most of a header is padding.
fn meaningful(file: &[u8]) -> Vec<usize> {
    (0..file.len()).filter(|&at| file[at.saturating_sub(8)..=at].iter().any(|&byte| byte != 0)).collect()
}

#[test]
fn a_file_that_is_cut_short_anywhere_is_refused() {
    for file in [TENSOR, BUNDLE] {
        assert!(exercise_readers(file));
        assert_eq!(
            (0..file.len()).find(|&length| exercise_readers(&file[..length]) && !file[length..].starts_with(b"TB01")),
            None
        );
    }
}

#[test]
fn a_header_with_any_wrong_field_is_refused() {
    for (at, size) in [(0, 4), (4, 4), (8, 4), (12, 4), (16, 8), (24, 8), (32, 8), (40, 8), (48, 1)] {
        for (file, filler) in [(TENSOR, 0), (TENSOR, 0xff), (BUNDLE, 0xff)] {
            let mut damaged = file.to_vec();
            damaged[at..at + size].fill(filler);
            assert!(!exercise_readers(&damaged), "{filler} at {at}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(2024), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_reads_back(
        precision in select(vec![Precision::F32, Precision::F16, Precision::Bf16, Precision::F64]),
        group in 1..=32u32,
        integers in vec(any::<i8>(), 0..100),
    ) {
        let groups = integers.len() / group as usize;
        let weights: Vec<f64> = integers[..groups * group as usize].iter().map(|&value| f64::from(value) / 4.0).collect();
        let mask = integers.iter().take(groups * group.div_ceil(8) as usize).map(|&byte| byte as u8).collect();
        let pruned = Pattern::new(group / 2, group).ok().map(|pattern| (pattern, mask));
        let read = TbFile::from_bytes(&TbFile::new(&weights, precision, pruned.clone())?.to_bytes())?;
        prop_assert_eq!((read.weights::<f64>(), read.precision()), (weights, precision));
        prop_assert_eq!(read.pattern().map(|pattern| (pattern, read.mask().to_vec())), pruned);
    }

    /// `exercise_readers` asserts that whatever is accepted lies within the file.
    #[test]
    fn damage_is_refused_or_harmless(is_bundle: bool, edits in vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..4)) {
        let mut file = if is_bundle { BUNDLE } else { TENSOR }.to_vec();
        let places = meaningful(&file);
        edits.iter().for_each(|(place, byte)| file[*place.get(&places)] = *byte);
        exercise_readers(&file);
    }
}
