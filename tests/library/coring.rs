//! CORING's masks, searches and layouts.

use tb_prune_host::*;

use crate::support::{assert_close, random, row};

fn coring(pattern: &str, selection: MaskSearch, redistribution: Redistribution) -> Coring {
    let mut settings = CoringSettings::default();
    (settings.selection, settings.redistribution) = (selection, redistribution);
    Coring::new(pattern.parse().unwrap(), settings)
}

#[test]
fn a_mask_has_exactly_n_bits_and_ties_keep_the_first() -> Result<()> {
    let device = Accelerator::open(DeviceChoice::Auto)?;
    let scores =
        row(&[[0.0; 12], [f32::NAN; 12], [-1.0, -2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 5.0, 0.0, f32::NAN]].concat());
    for scores in [scores.to_device(&device)?, scores] {
        let mask = coring("3:12", MaskSearch::TopN, Redistribution::None).generate_nm_mask(&scores)?;
        assert_eq!(mask.to_bytes("3:12".parse()?)?, [0b111, 0, 0b111, 0, 0b100, 0b1010]);
        assert!(mask.to_ampere_metadata().is_err());
    }
    Ok(())
}

#[test]
fn proportional_redistribution_follows_the_scores_away_from_zero() -> Result<()> {
    let mut weights = row(&[1.0, -8.0, -3.0, 5.0]);
    coring("2:4", MaskSearch::TopN, Redistribution::Proportional).prune(&row(&[0.0, 3.0, 0.5, 1.0]), &mut weights)?;
    assert_close(&weights.to_vec()?, &[0.0, -11.0, 0.0, 6.0], 1e-12);
    Ok(())
}

#[test]
fn with_a_hessian_the_optimal_search_finds_the_best_mask_and_swaps_come_between() -> Result<()> {
    let mut totals = [0.0; 3];
    for seed in 0..40 {
        let (weights, inputs) = (random(seed, 8), random(seed + 100, 5 * 8));
        let hessian: Vec<f64> = (0..64).map(|at| inputs.chunks(8).map(|x| x[at / 8] * x[at % 8]).sum()).collect();
        let error = |kept: &dyn Fn(usize) -> bool| -> f64 {
            (0..64)
                .filter(|at| !kept(at / 8) && !kept(at % 8))
                .map(|at| weights[at / 8] * hessian[at] * weights[at % 8])
                .sum()
        };
        let [top, swaps, optimal] = [MaskSearch::TopN, MaskSearch::SwapRefine, MaskSearch::Optimal].map(|selection| {
            let search = coring("4:8", selection, Redistribution::None);
            let mask = search.generate_nm_mask_by_hessian(&row(&weights), &row(&hessian)).unwrap();
            assert_eq!(mask.dropped(), 4);
            error(&|at| mask.kept()[at])
        });
        let all = (0..=u8::MAX).filter(|mask| mask.count_ones() == 4).map(|mask| error(&|at| mask >> at & 1 == 1));
        assert!(optimal <= all.fold(f64::MAX, f64::min) + 1e-12 && swaps <= top + 1e-12, "seed {seed}");
        totals = [totals[0] + optimal, totals[1] + swaps, totals[2] + top];
    }
    assert!(totals[0] < totals[1] && totals[1] < totals[2], "{totals:?}");
    Ok(())
}

#[test]
fn ampere_metadata_names_the_two_positions_of_each_group() -> Result<()> {
    let kept = [0b0011, 0b0101, 0b1001, 0b0110, 0b1010, 0b1100].map(|mask| [0, 1, 2, 3].map(|at| mask >> at & 1 == 1));
    assert_eq!(Mask::from(kept.concat()).to_ampere_metadata()?, [0x9c84, 0x44ed]);
    Ok(())
}
