//! EHAP against its formulas, and its results on the host against those on a device.

use tb_prune_host::*;

use crate::support::{assert_close, random, row};

fn settings(edit: impl FnOnce(&mut EhapSettings)) -> EhapSettings {
    let mut settings = EhapSettings::default();
    edit(&mut settings);
    settings
}

#[test]
fn the_fisher_average_and_the_scores_follow_their_formulas() -> Result<()> {
    for (decay, fisher) in [(1.0, [5.0, 10.0]), (0.75, [3.0, 7.0])] {
        for score in [Score::Obd, Score::Obs, Score::Normalized] {
            let mut ehap = Ehap::new(settings(|s| (s.ema_decay, s.score, s.damping) = (decay, score, 0.5)))?;
            ehap.accumulate_fisher(&row(&[1.0, -2.0]), 1.0)?;
            ehap.accumulate_fisher(&row(&[3.0, 4.0]), 1.0)?;
            assert_eq!((ehap.fisher().unwrap().to_vec()?, ehap.steps()), (fisher.to_vec(), 2));
            let divisors = match score {
                Score::Obs => [2.0, 2.0],
                Score::Normalized => [5.0, 10.0],
                _ => [1.0, 1.0],
            };
            let wanted = [0, 1].map(|i| [4.0, 9.0][i] * (fisher[i] + 0.25 * (fisher[0] + fisher[1])) / divisors[i]);
            assert_close(&ehap.compute_importance(&row(&[2.0, -3.0]))?.to_vec()?, &wanted, 1e-12);
            ehap.reset();
            assert_eq!(ehap.compute_importance(&row(&[2.0, -3.0]))?.to_vec()?, [4.0, 9.0]);
        }
    }
    let mut ehap = Ehap::new(settings(|s| {
        (s.normalize_fisher, s.absolute_damping, s.damping, s.score) = (true, true, 1.0, Score::Obd)
    }))?;
    ehap.accumulate_fisher(&row(&[3f64.sqrt(), 2.0]), 7.0)?;
    assert_close(&ehap.compute_importance(&row(&[1.0, 1.0]))?.to_vec()?, &[1.6, 1.8], 1e-12);
    Ok(())
}

#[test]
fn compensation_moves_the_dropped_weights_before_they_are_zeroed() -> Result<()> {
    for (compensation, wanted) in
        [(Compensation::Bias, [3.0, 0.0, -1.0, 0.0]), (Compensation::Redistribute, [4.08, 0.0, -2.08, 0.0])]
    {
        let mut weights = row(&[3.0, 1.0, -4.0, 2.0]);
        Ehap::new(settings(|s| s.compensation = compensation))?.prune(&mut weights, "0.5".parse()?)?;
        assert_close(&weights.to_vec()?, &wanted, 1e-12);
    }
    Ok(())
}

/// The expected weights are worked out by hand from the rule in docs/ehap.md, and all are exact in f32.
#[test]
fn compensate_weights_gives_the_values_of_its_rule() -> Result<()> {
    // Three runs of eight weights and a short one. The mask is given, and does not follow the scores.
    let weights = [
        &[1.0, -2.0, 3.0, 4.0, -5.0, 6.0, 7.0, 8.0][..],
        &[1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0],
        &[0.5; 8],
        &[-3.0, 10.0, 20.0, -1.0],
    ]
    .concat();
    let scores = [
        &[1.0, 9.0, 2.0, 9.0, 5.0, 9.0, 0.0, 9.0][..],
        &[0.0, 0.0, 0.0, 0.0, 9.0, 9.0, 9.0, 9.0],
        &[1.0; 8],
        &[9.0, 3.0, 1.0, 9.0],
    ]
    .concat();
    let mask = Mask::from(
        ["10101010", "11110000", "00000000", "0110"].concat().bytes().map(|bit| bit == b'1').collect::<Vec<_>>(),
    );

    // The runs drop 16, 8, 4 and -4. Their total of 24 goes to the last kept weight, which is not the last weight.
    let mut by_bias = weights.clone();
    by_bias[26] = 44.0;
    // The first run shares 16 as 1:2:5:0, and the last shares -4 as 3:1. The second has no kept score, and the third
    // no kept weight, so neither changes. Dropped weights stay until the mask is applied.
    let mut redistributed = weights.clone();
    redistributed[..8].copy_from_slice(&[3.0, -2.0, 7.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    redistributed[24..].copy_from_slice(&[-3.0, 7.0, 19.0, -1.0]);

    let device = Accelerator::open(DeviceChoice::Auto)?;
    let narrow = |values: &[f64]| values.iter().map(|&value| value as f32).collect::<Vec<_>>();
    for (compensation, wanted) in
        [(Compensation::None, &weights), (Compensation::Bias, &by_bias), (Compensation::Redistribute, &redistributed)]
    {
        let settings = settings(|s| s.compensation = compensation);
        let mut on_host = row(&weights);
        Ehap::new(settings)?.compensate_weights(&mut on_host, &row(&scores), &mask)?;
        assert_eq!(on_host.to_vec()?, *wanted, "{compensation}");

        let mut on_device = row(&narrow(&weights)).to_device(&device)?;
        Ehap::new(settings)?.compensate_weights(&mut on_device, &row(&narrow(&scores)), &mask)?;
        assert_eq!((on_device.to_vec()?, on_device.is_on_device()), (narrow(wanted), true), "{compensation}");
    }
    Ok(())
}

#[test]
fn compensate_weights_changes_nothing_if_no_weight_is_kept_or_a_length_is_wrong() -> Result<()> {
    for compensation in [Compensation::Bias, Compensation::Redistribute] {
        let (ehap, mut weights) = (Ehap::new(settings(|s| s.compensation = compensation))?, row(&[1.0, 2.0]));
        ehap.compensate_weights(&mut weights, &row(&[1.0, 1.0]), &vec![false, false].into())?;
        assert!(ehap.compensate_weights(&mut weights, &row(&[1.0]), &vec![true, false].into()).is_err());
        assert!(ehap.compensate_weights(&mut weights, &row(&[1.0, 1.0]), &vec![true, false, true].into()).is_err());
        assert_eq!(weights.to_vec()?, [1.0, 2.0]);
    }
    Ok(())
}

#[test]
fn the_iterative_strategy_hits_each_target_of_its_schedule() -> Result<()> {
    for sparsity in ["0.5", "2:4"] {
        let (mut weights, mut kept) = (row(&random(1, 1000)), Vec::new());
        let mut count =
            |weights: &Tensor<f64>| weights.to_vec().map(|all| kept.push(all.iter().filter(|&&w| w != 0.0).count()));
        let mut ehap = Ehap::new(settings(|s| s.strategy = Strategy::Iterative))?;
        assert_eq!(ehap.prune_refreshing(&mut weights, sparsity.parse()?, |_, now| count(now))?, 500);
        count(&weights)?;
        assert_eq!(kept, [756, 608, 532, 504, 500]);
    }
    Ok(())
}

/// The kept weights are the best for the mask exactly if `H (after - before)` is zero at each of them.
#[test]
fn block_obs_leaves_the_kept_weights_at_the_minimum_of_its_hessian() -> Result<()> {
    let (before, gradients) = (random(2, 128), [3, 4, 5].map(|seed| random(seed, 128)));
    for sparsity in ["2:4", "5:32", "0.6"] {
        let mut ehap =
            Ehap::new(settings(|s| (s.strategy, s.absolute_damping, s.history) = (Strategy::BlockObs, true, 2)))?;
        for gradient in &gradients {
            ehap.accumulate_fisher(&row(gradient), 1.0)?;
            ehap.store_gradient(&row(gradient))?;
        }
        let mut weights = row(&before);
        let removed = ehap.prune(&mut weights, sparsity.parse()?)?;
        let (after, fisher) = (weights.to_vec()?, ehap.fisher().unwrap().to_vec()?);
        assert_eq!(after.iter().filter(|&&weight| weight == 0.0).count(), removed);
        let hessian = |i: usize, j: usize| {
            f64::from(i == j) * (fisher[i] + 0.01)
                + gradients[1][i] * gradients[1][j] / 1f64.exp()
                + gradients[2][i] * gradients[2][j]
        };
        for i in (0..128).filter(|&i| after[i] != 0.0) {
            let slope: f64 = (0..128).map(|j| hessian(i, j) * (after[j] - before[j])).sum();
            assert!(slope.abs() < 1e-6, "{sparsity}: {slope} at {i}");
        }
    }
    Ok(())
}

/// The device is a GPU where there is one.
#[test]
fn f64_the_host_and_a_device_agree() -> Result<()> {
    fn pruned<T: Real>(
        settings: EhapSettings,
        sparsity: &str,
        place: impl Fn(u64) -> Result<Tensor<T>>,
    ) -> Result<Vec<T>> {
        let (mut ehap, mut weights) = (Ehap::new(settings)?, place(0)?);
        for seed in 1..4 {
            ehap.accumulate_fisher(&place(seed)?, 0.5)?;
            ehap.store_gradient(&place(seed)?)?;
        }
        ehap.prune(&mut weights, sparsity.parse()?)?;
        assert_eq!(weights.is_on_device(), place(0)?.is_on_device());
        weights.to_vec()
    }
    let device = Accelerator::open(DeviceChoice::Auto)?;
    let single = |seed| Tensor::new(&[3, 5, 48], random(seed, 720).into_iter().map(|value| value as f32).collect());
    for strategy in [Strategy::OneShot, Strategy::Iterative, Strategy::BlockObs] {
        for (sparsity, score, compensation) in [
            ("2:4", Score::Obd, Compensation::None),
            ("7:16", Score::Obs, Compensation::Redistribute),
            ("0.3", Score::Normalized, Compensation::None),
        ] {
            let settings = settings(|s| (s.strategy, s.score, s.compensation) = (strategy, score, compensation));
            let exact = pruned(settings, sparsity, |seed| row(&random(seed, 720)).to_device(&device))?;
            for found in [
                pruned(settings, sparsity, single)?,
                pruned(settings, sparsity, |seed| single(seed)?.to_device(&device))?,
            ] {
                assert_close(&found.into_iter().map(f64::from).collect::<Vec<_>>(), &exact, 1e-3);
            }
        }
    }
    Ok(())
}

#[test]
fn unstructured_selection_is_exact_among_ties_and_nan() -> Result<()> {
    let (ehap, device) = (Ehap::new(EhapSettings::default())?, Accelerator::open(DeviceChoice::Auto)?);
    let scores = row(&[1f32, 0.0, 1.0, f32::NAN, -0.0, 1.0, 2.0, 1.0]);
    for scores in [scores.to_device(&device)?, scores] {
        assert_eq!(
            ehap.select_pruning_mask(&scores, "0.5".parse()?)?.kept(),
            [1, 0, 1, 1, 0, 0, 1, 0].map(|bit| bit == 1)
        );
    }
    Ok(())
}

#[test]
fn tensors_keep_their_values_while_others_come_and_go() -> Result<()> {
    let (device, mut live) = (Accelerator::open(DeviceChoice::Auto)?, Vec::new());
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..60u8 {
        let values = vec![f32::from(step); rng.usize(1..200 * (usize::from(step) + 1))];
        live.push((row(&values).to_device(&device)?, values));
        live.retain(|_| rng.u8(..8) > 0);
        assert!(live.iter().all(|(tensor, values)| tensor.to_vec().is_ok_and(|found| found == *values)));
    }
    Ok(())
}

#[test]
fn misuse_is_an_error() -> Result<()> {
    for shape in [&[0][..], &[3], &[1; 9], &[usize::MAX, 2]] {
        assert!(Tensor::new(shape, vec![1f32]).is_err(), "{shape:?}");
    }
    assert!(Ehap::<f32>::new(settings(|s| s.damping = f64::NAN)).is_err());
    let mut ehap = Ehap::new(EhapSettings::default())?;
    assert!(ehap.prune(&mut Tensor::new(&[4, 3], vec![1.0; 12])?, "2:4".parse()?).is_err());
    assert!(ehap.prune(&mut row(&[1.0; 4]), Sparsity::Unstructured(1.5)).is_err());
    ehap.accumulate_fisher(&row(&[1.0; 8]), 1.0)?;
    assert!(
        ehap.accumulate_fisher(&row(&[1.0; 4]), 1.0).is_err()
            && ehap.prune(&mut row(&[1.0; 4]), "2:4".parse()?).is_err()
    );
    Ok(())
}
