//! The driver's copy and cuBLAS, loaded at run time into the engine's context.

use std::ffi::{c_int, c_void};

use libloading::Library;
use tb_kernels::ops::Gemm;
use tb_prune_host::internals::{DType, Engine, Matrix};

type Handle = *mut c_void;
type Scalar = *const f32;
/// `cublasGemmEx`, with each matrix as an address, a type and a leading dimension.
type GemmFn = unsafe extern "C" fn(
    Handle,
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    Scalar,
    u64,
    c_int,
    c_int,
    u64,
    c_int,
    c_int,
    Scalar,
    u64,
    c_int,
    c_int,
    c_int,
    c_int,
) -> c_int;

pub struct Baselines {
    driver: Library,
    cublas: Option<(Library, Handle)>,
}

impl Baselines {
    pub fn load() -> Self {
        // SAFETY: loading runs the libraries' own initializers, and the signature is the one in cuBLAS's header.
        unsafe {
            let library = ["libcublas.so.13", "libcublas.so.12", "libcublas.so"]
                .into_iter()
                .find_map(|name| Library::new(name).ok());
            let cublas = library.map(|library| {
                let mut handle = std::ptr::null_mut();
                assert_eq!(
                    library.get::<unsafe extern "C" fn(*mut Handle) -> c_int>("cublasCreate_v2").unwrap()(&mut handle),
                    0
                );
                (library, handle)
            });
            if cublas.is_none() {
                eprintln!("cuBLAS was not found, so GEMMs have no baseline; put its folder in LD_LIBRARY_PATH");
            }
            Self { driver: Library::new("libcuda.so.1").unwrap(), cublas }
        }
    }

    pub fn synchronize(&self) {
        // SAFETY: the signature is the one in the driver's header.
        assert_eq!(unsafe { self.driver.get::<unsafe extern "C" fn() -> c_int>("cuCtxSynchronize").unwrap()() }, 0);
    }

    pub fn copy(&self, engine: &Engine, from: Matrix, to: Matrix) -> Box<dyn Fn()> {
        // SAFETY: the signature is the one in the driver's header.
        let copy =
            *unsafe { self.driver.get::<unsafe extern "C" fn(u64, u64, usize) -> c_int>("cuMemcpyDtoD_v2") }.unwrap();
        let [source, destination] = [from, to].map(|matrix| engine.address_of(matrix));
        // SAFETY: both rows of bytes are in the arena.
        Box::new(move || assert_eq!(unsafe { copy(destination, source, from.cols as usize) }, 0))
    }

    /// cuBLAS has no bf16 GEMM of one triangle, so it computes the whole square.
    pub fn gemm(&self, engine: &Engine, op: Gemm) -> Option<Box<dyn Fn()>> {
        const COMPUTE_32F: c_int = 68;
        const DEFAULT_ALGORITHM: c_int = -1;
        let (library, handle) = self.cublas.as_ref()?;
        // SAFETY: the signature is the one in cuBLAS's header.
        let (call, handle) = (*unsafe { library.get::<GemmFn>("cublasGemmEx") }.unwrap(), *handle);
        let describe = |matrix: Matrix| {
            (engine.address_of(matrix), if matrix.dtype == DType::F32 { 0 } else { 14 }, matrix.stride as c_int)
        };
        // cuBLAS is column-major, so it is asked for the transposed result.
        let [a, b, c] = [op.b, op.a, op.out].map(describe);
        let [trans_a, trans_b] = [!op.b_mn_major, op.a_mn_major].map(c_int::from);
        let [m, n, k] = [op.out.cols, op.out.rows, op.depth()].map(|length| length as c_int);
        let beta = f32::from(op.epilogue.accumulates());
        Some(Box::new(move || {
            // SAFETY: the matrices are in the arena, with the shapes of a valid GEMM.
            let status = unsafe {
                call(
                    handle,
                    trans_a,
                    trans_b,
                    m,
                    n,
                    k,
                    &1.0,
                    a.0,
                    a.1,
                    a.2,
                    b.0,
                    b.1,
                    b.2,
                    &beta,
                    c.0,
                    c.1,
                    c.2,
                    COMPUTE_32F,
                    DEFAULT_ALGORITHM,
                )
            };
            assert_eq!(status, 0);
        }))
    }
}
