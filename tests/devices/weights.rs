//! The ways from a file into a compressed weight on the device.

use std::path::Path;

use half::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tb_prune_host::internals::*;
use tb_prune_host::{ConvertJob, Format, Precision, Result, Silent};

use crate::suite::Suite;

const NAME: &str = "model.layers.0.mlp.up_proj.weight";
const OUTPUTS: u64 = 7;

pub fn add_to(suite: &mut Suite) {
    suite.add("weights::packed_ones_reach_the_device_as_they_are_stored", |engine| {
        // On the device, rows of indices are padded for the first width and not for the second.
        for inputs in [192, 256] {
            [Precision::Bf16, Precision::F32].into_iter().for_each(|dtype| check(engine, inputs, dtype).unwrap());
        }
    });
}

/// 2:4 weights whose first group has only a negative zero in its last place. The packed format keeps that zero, and
/// compressing on the device does not, so the indices tell which way the weights came.
fn write_dense(path: &Path, inputs: u64) {
    let mut rng = fastrand::Rng::with_seed(inputs);
    let mut values = vec![0.0, 0.0, 0.0, -0.0];
    for _ in 1..OUTPUTS * inputs / 4 {
        let mut group = [rng.f32() + 0.5, -rng.f32() - 0.5, 0.0, 0.0];
        rng.shuffle(&mut group);
        values.extend(group);
    }
    let bytes: Vec<u8> = values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
    let tensor = TensorView::new(Dtype::BF16, vec![OUTPUTS as usize, inputs as usize], &bytes).unwrap();
    safetensors::serialize_to_file([(NAME, tensor)], None, path).unwrap();
}

fn check(engine: &mut Engine, inputs: u64, dtype: Precision) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("model.safetensors");
    write_dense(&source, inputs);
    let converted = |format: Format| {
        let mut job = ConvertJob::new(&source, folder.path().join(format.to_string()));
        (job.format, job.storage.dtype) = (Some(format), Some(dtype));
        tb_prune_host::convert(&job, &Silent).and_then(|_| Checkpoint::open(&job.output))
    };
    let (plain, packed) = (converted(Format::Hf)?, converted(Format::Packed)?);

    let arena = &mut Arena::default();
    let (transfer, weight) = (Transfer::new(arena), Weight::new(arena, WeightFormat::Sparse24, OUTPUTS, inputs));
    // Dense rows pass through three at a time, and the last pass has fewer.
    let staging = arena.matrix(DType::Bf16, 1, 3 * inputs);
    engine.reserve(arena)?;
    let Weight::Sparse24 { values, indices } = weight else { panic!("another format was planned") };
    let loaded = |checkpoint: &Checkpoint| -> Result<(Vec<u16>, Vec<u16>)> {
        weight.load(engine, transfer, checkpoint, checkpoint.require(NAME)?, staging)?;
        let rows = (0..OUTPUTS).map(|row| engine.fetch(indices.rows_in(row..row + 1)));
        Ok((engine.fetch(values)?, rows.collect::<Result<Vec<Vec<u16>>>>()?.concat()))
    };
    let ((mut kept, mut places), (stored_kept, stored_places)) = (loaded(&plain)?, loaded(&packed)?);
    assert_eq!((places[0] & 0xf, kept[1]), (0b0100, 0), "the device keeps the first two zeros");
    (places[0], kept[1]) = (places[0] | 0b1100, bf16::NEG_ZERO.to_bits());
    assert_eq!((stored_kept, stored_places), (kept, places), "{inputs} inputs of {dtype}");
    Ok(())
}
