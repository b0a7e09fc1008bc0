//! The harness is itself tested: kernels that are wrong in small ways must fail it.

use libtest_mimic::{Failed, Trial};
use tb_kernels::ops::*;
use tb_kernels::{Nm, simulator};
use tb_prune_host::CpuTier;
use tb_prune_host::internals::cpu::{Cpu, Tier};
use tb_prune_host::internals::{DType, Engine, Host, Matrix, Op, Processor, gemm};

use crate::suite::Target;

/// Runs a wrong kernel, or gives a wrong operation for the CPU to run.
type Fault = fn(Op) -> Option<Op>;

struct Sabotaged {
    cpu: Cpu,
    fault: Fault,
    /// What it tells the harness, true or not.
    declares_int16: bool,
}

impl Processor for Sabotaged {
    fn name(&self) -> String {
        "a sabotaged device".into()
    }

    fn uses_int16(&self, op: &Op) -> bool {
        self.declares_int16 && self.cpu.uses_int16(op)
    }

    unsafe fn execute(&self, op: &Op) -> tb_prune_host::Result<()> {
        // SAFETY: each fault stays inside the case's image, which has a gap after every matrix.
        (self.fault)(*op).map_or(Ok(()), |wrong| unsafe { self.cpu.execute(&wrong) })
    }
}

/// Checks one operation on the best CPU tier, which always has the int16 GEMM, with a fault added.
fn check_with(fault: Fault, op: &str, declares_int16: bool) -> Result<(), String> {
    let device = Sabotaged { cpu: Cpu::new(Tier::best()), fault, declares_int16 };
    crate::parity::holds(&mut Engine::new(Host::new(device)), op, 64)
}

/// The int16 GEMM passes the harness on a device that declares it, and fails on one that does not.
fn only_a_declared_int16_gemm_gets_the_wider_bound() -> Result<(), Failed> {
    check_with(Some, "Gemm", true)?;
    let verdict = check_with(Some, "Gemm", false).expect_err("undeclared int16 rounding went unnoticed");
    assert!(verdict.contains("of `out` differ") && verdict.contains("allow_int16: true"), "{verdict}");
    // Without the rounding, the tight bound is met.
    let never_int16: Fault = |op| match op {
        Op::Gemm(gemm) => Some(Gemm { allow_int16: false, ..gemm }.into()),
        _ => Some(op),
    };
    Ok(check_with(never_int16, "Gemm", false)?)
}

/// The wider bound is for the CPU tiers that round to int16, and for no other back end.
fn only_cpu_tiers_other_than_amx_declare_int16() -> Result<(), Failed> {
    let any = Matrix::ABSENT;
    let op = &Gemm { allow_int16: true, ..gemm(any, Epilogue::Assign, any, any) }.into();
    for tier in Tier::LADDER {
        assert_eq!(Target::Emulated(tier).open()?.uses_int16(op), tier != CpuTier::Amx, "{tier}");
    }
    assert!(!Target::Simulated.open()?.uses_int16(op));
    Ok(())
}

fn rounds_twice(op: Op) -> Option<Op> {
    let Op::FisherAccumulate(FisherAccumulate { gradients, fisher, alpha, decay }) = op else { return Some(op) };
    for col in 0..fisher.cols {
        // SAFETY: both matrices have this column.
        unsafe {
            fisher.set(0, col, alpha * gradients.get(0, col) * gradients.get(0, col) + decay * fisher.get(0, col))
        };
    }
    None
}

fn compares_signed_scores(op: Op) -> Option<Op> {
    let Op::NmMask24(NmMask24 { scores, mask }) = op else { return Some(op) };
    // SAFETY: the two kernels have one contract at 2:4.
    unsafe { simulator::launch(&NmMaskGeneric { scores, mask, pattern: Nm::TWO_OF_FOUR }) };
    None
}

fn resized(op: Op, cols: fn(u64) -> u64) -> Option<Op> {
    let Op::Fill(fill) = op else { return Some(op) };
    Some(Fill { out: Matrix { cols: cols(fill.out.cols), ..fill.out }, ..fill }.into())
}

fn drops_a_bf16_term(op: Op) -> Option<Op> {
    match op {
        Op::Gemm(mut product) if product.a.dtype == DType::Bf16 && !product.a_mn_major && product.depth() > 200 => {
            product.a.cols -= 1;
            Some(product.into())
        }
        _ => Some(op),
    }
}

/// Rounds the inputs of integer weights to 8 bits in runs of eight, where the contract allows no fewer than 16.
fn rounds_inputs_to_int8(op: Op) -> Option<Op> {
    let Op::QuantizedLinear(layer) = op else { return Some(op) };
    let (input, cpu) = (layer.input, Cpu::new(Tier::best()));
    let places = || (0..input.rows).flat_map(|row| (0..input.cols).map(move |col| (row, col)));
    // SAFETY: these are the input's own elements, and the operation is as it came.
    unsafe {
        let values: Vec<f32> = places().map(|(row, col)| input.get(row, col)).collect();
        for (index, (row, col)) in places().enumerate().filter(|_| cpu.uses_int16(&op)) {
            let largest = values[index / 8 * 8..][..8].iter().fold(f32::MIN_POSITIVE, |top, own| own.abs().max(top));
            let unit = (largest.log2().floor() - 6.0).exp2();
            input.set(row, col, (values[index] / unit).round() * unit);
        }
        cpu.execute(&op).expect("the CPU computes it");
        places().zip(values).for_each(|((row, col), value)| input.set(row, col, value));
    }
    None
}

fn scales_scores_wrongly(op: Op) -> Option<Op> {
    match op {
        // Otherwise the log-sum-exp may give it away first, and nothing would show that the outputs' bound is tight.
        Op::Attention(op) if !op.lse.is_present() => Some(Attention { scale: op.scale * 1.02, ..op }.into()),
        _ => Some(op),
    }
}

pub fn trials() -> Vec<Trial> {
    let faults: [(&str, &str, Fault, &str); 7] = [
        ("rounds_twice", "FisherAccumulate", rounds_twice, "of `fisher` differ"),
        ("compares_signed_scores", "NmMask24", compares_signed_scores, "of `mask` differ"),
        ("misses_a_column", "Fill", |op| resized(op, |cols| cols.saturating_sub(1)), "found 0xcdcd"),
        ("overruns_a_row", "Fill", |op| resized(op, |cols| cols + 1), "wrote outside its outputs"),
        ("drops_a_term", "Gemm", drops_a_bf16_term, "of `out` differ"),
        ("rounds_inputs_to_int8", "QuantizedLinear", rounds_inputs_to_int8, "of `out` differ"),
        ("scales_scores_wrongly", "Attention", scales_scores_wrongly, "of `out` differ"),
    ];
    let trial = |(name, op, fault, complaint): (&str, &'static str, Fault, &'static str)| {
        Trial::test(format!("harness_catches_a_kernel_that::{name}"), move || {
            let verdict = check_with(fault, op, true).expect_err("the fault went unnoticed");
            assert!(verdict.contains(complaint), "{verdict}");
            Ok(())
        })
    };
    let bounds = [
        Trial::test(
            "int16_bound::is_only_for_a_device_that_declares_it",
            only_a_declared_int16_gemm_gets_the_wider_bound,
        ),
        Trial::test(
            "int16_bound::is_declared_by_cpu_tiers_other_than_amx",
            only_cpu_tiers_other_than_amx_declare_int16,
        ),
    ];
    faults.map(trial).into_iter().chain(bounds).collect()
}
