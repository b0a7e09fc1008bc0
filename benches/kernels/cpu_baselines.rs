//! f32 GEMMs by OpenBLAS, loaded at run time, and by faer, with the feature of that name.

use std::cell::RefCell;
use std::ffi::c_int;

use libloading::Library;
use tb_kernels::ops::Gemm;

use crate::Baseline;

/// `cblas_sgemm`: the order, two transpositions, three sizes, and each matrix with its leading dimension.
type GemmFn = unsafe extern "C" fn(
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    f32,
    *const f32,
    c_int,
    *const f32,
    c_int,
    f32,
    *mut f32,
    c_int,
);

/// The baselines of a GEMM. They get operands that are f32 already, and compute the whole of a triangular result.
pub fn gemms(op: Gemm) -> Vec<Baseline> {
    let [rows, cols, inner] = [op.out.rows, op.out.cols, op.depth()].map(|length| length as usize);
    let operands = || {
        let [a, b, out] = [rows * inner, cols * inner, rows * cols]
            .map(|count| (0..count).map(|_| fastrand::f32() - 0.5).collect::<Vec<_>>());
        (a, b, RefCell::new(out))
    };
    let mut all: Vec<Baseline> = Vec::new();
    // SAFETY: loading runs the library's own initializers, and it is never unloaded.
    if let Ok(library) = unsafe { Library::new("libopenblas.so.0") }.map(|library| &*Box::leak(Box::new(library))) {
        const ROW_MAJOR: c_int = 101;
        // SAFETY: the signature is the one in its header.
        let (call, (a, b, out)) = (*unsafe { library.get::<GemmFn>("cblas_sgemm") }.unwrap(), operands());
        let ([m, n, k], beta) =
            ([rows, cols, inner].map(|length| length as c_int), f32::from(op.epilogue.accumulates()));
        let (trans_a, stride_a) = if op.a_mn_major { (112, m) } else { (111, k) };
        let (trans_b, stride_b) = if op.b_mn_major { (111, n) } else { (112, k) };
        // SAFETY: the three vectors have the sizes of this GEMM.
        let run = move || unsafe {
            call(
                ROW_MAJOR,
                trans_a,
                trans_b,
                m,
                n,
                k,
                1.0,
                a.as_ptr(),
                stride_a,
                b.as_ptr(),
                stride_b,
                beta,
                out.borrow_mut().as_mut_ptr(),
                n,
            )
        };
        all.push(("OpenBLAS", Box::new(run)));
    }
    #[cfg(feature = "faer")]
    {
        use faer::{Accum, MatMut, MatRef, Par};
        let ((a, b, out), accumulate) =
            (operands(), if op.epilogue.accumulates() { Accum::Add } else { Accum::Replace });
        let run = move || {
            let view = |values, mn, is_mn_major| match is_mn_major {
                true => MatRef::from_column_major_slice(values, mn, inner),
                false => MatRef::from_row_major_slice(values, mn, inner),
            };
            let (a, b, mut out) =
                (view(&a[..], rows, op.a_mn_major), view(&b[..], cols, op.b_mn_major), out.borrow_mut());
            let transposed = MatMut::from_column_major_slice_mut(&mut out[..], cols, rows);
            faer::linalg::matmul::matmul(transposed, accumulate, b, a.transpose(), 1.0, Par::rayon(0));
        };
        all.push(("faer", Box::new(run)));
    }
    all
}
