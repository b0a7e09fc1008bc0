//! A group-by as a GEMM with a one-hot matrix, on each of this CPU's tiers, against integer arithmetic.
//!
//! `cargo run --release -p tb-prune-host --example group_by`
//!
//! bf16 holds a byte exactly, and f32 any sum below 2^24. So with each value split into its high and its low byte, the
//! sums and counts of 65,536 rows at a time are exact, and all tiers must agree to the bit.

use std::time::Instant;

use half::bf16;
use tb_prune_host::Result;
use tb_prune_host::internals::cpu::{Cpu, PackedB, Tier};

const KEYS: usize = 413;
const VALUES: usize = 15;
const ROWS_AT_ONCE: usize = 1 << 16;

type Row = (usize, [u16; VALUES]);
/// For each key, its sums and then its count.
type Totals = Vec<[u64; VALUES + 1]>;

fn table(rows: usize) -> Vec<Row> {
    let mut rng = fastrand::Rng::with_seed(1);
    // Squaring makes the first keys far more common, and their sums large.
    (0..rows).map(|_| (rng.usize(..KEYS).pow(2) / KEYS, [(); VALUES].map(|()| rng.u16(..)))).collect()
}

fn by_integers(table: &[Row]) -> Totals {
    let mut totals = vec![[0; VALUES + 1]; KEYS];
    for (key, values) in table {
        totals[*key].iter_mut().zip(values.iter().chain(&[1])).for_each(|(total, &value)| *total += u64::from(value));
    }
    totals
}

fn by_gemm(cpu: &Cpu, table: &[Row]) -> Result<Totals> {
    let mut totals = vec![[0; VALUES + 1]; KEYS];
    for rows in table.chunks(ROWS_AT_ONCE) {
        let mut one_hot = PackedB::new(rows.len(), KEYS);
        for (number, &(key, _)) in rows.iter().enumerate() {
            let index = one_hot.index(number, key);
            one_hot.values_mut()[index] = bf16::ONE.to_bits();
        }
        let part = |part: usize| {
            rows.iter().map(move |(_, values)| values.get(part / 2).unwrap_or(&1).to_le_bytes()[part % 2])
        };
        let bytes: Vec<u16> = (0..2 * VALUES + 1).flat_map(part).map(|byte| bf16::from(byte).to_bits()).collect();
        for (at, sum) in cpu.multiply(&bytes, &one_hot)?.into_iter().enumerate() {
            totals[at % KEYS][at / KEYS / 2] += (sum as u64) << (at / KEYS % 2 * 8);
        }
    }
    Ok(totals)
}

fn main() -> Result<()> {
    let table = table(8 * ROWS_AT_ONCE);
    for tier in Tier::LADDER.into_iter().filter_map(Tier::find) {
        let (cpu, start) = (Cpu::checked(tier)?, Instant::now());
        let totals = by_gemm(&cpu, &table)?;
        let rate = table.len() as f64 / start.elapsed().as_secs_f64() / 1e6;
        assert_eq!(totals, by_integers(&table));
        println!("{tier}: exact, at {rate:.2} million rows a second");
    }
    Ok(())
}

#[test]
fn every_tier_here_and_each_emulated_one_equals_integer_arithmetic() -> Result<()> {
    let table = table(5001);
    for tier in
        Tier::LADDER.into_iter().filter_map(Tier::find).chain(Tier::LADDER[..2].iter().copied().map(Tier::emulated))
    {
        assert_eq!(by_gemm(&Cpu::checked(tier)?, &table)?, by_integers(&table), "{tier}");
    }
    Ok(())
}
