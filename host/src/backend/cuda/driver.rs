//! Stands in for `libcuda` at link time and finds the real one at run time, so that the program starts without it.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cust::error::{CudaError, CudaResult};
use cust::stream::Stream;
use cust::sys::{CUfunction, CUgraph, CUgraphExec, CUresult, CUstream};
use libloading::Library;
use tb_kernels::TensorMap;

use super::errors::UNNAMED_CODE;
use crate::types::Matrix;

/// A function of the driver.
///
/// # Safety
///
/// `F` is the type that the driver's header gives the function.
unsafe fn find<F: Copy>(name: &str) -> Option<F> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading the driver runs only its own initializers.
    let driver = DRIVER.get_or_init(|| unsafe { Library::new("libcuda.so.1") }.ok());
    // SAFETY: the caller names the type, and the library is never unloaded.
    unsafe { driver.as_ref()?.get::<F>(name) }.ok().map(|symbol| *symbol)
}

type Pointer = *mut c_void;

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        // A shared library must not export it, or it could stand in for the driver in the rest of its process.
        #[cfg(target_os = "linux")]
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));

        /// # Safety
        ///
        /// The arguments meet the contract of the driver's function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            static REAL: OnceLock<Option<unsafe extern "C" fn($($type),*) -> c_uint>> = OnceLock::new();
            // SAFETY: the signature is the one in the driver's header, and the arguments are the caller's.
            status(unsafe { REAL.get_or_init(|| find(stringify!($name))).map(|real| real($($argument),*)) })
        }
    )*};
}

const STATUSES: [(CUresult, CudaResult<()>); 12] = [
    (CUresult::CUDA_SUCCESS, Ok(())),
    (CUresult::CUDA_ERROR_INVALID_VALUE, Err(CudaError::InvalidValue)),
    (CUresult::CUDA_ERROR_OUT_OF_MEMORY, Err(CudaError::OutOfMemory)),
    (CUresult::CUDA_ERROR_NO_DEVICE, Err(CudaError::NoDevice)),
    (CUresult::CUDA_ERROR_ECC_UNCORRECTABLE, Err(CudaError::EccUncorrectable)),
    (CUresult::CUDA_ERROR_INVALID_PTX, Err(CudaError::InvalidPtx)),
    (CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, Err(CudaError::IllegalAddress)),
    (CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, Err(CudaError::LaunchOutOfResources)),
    (CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION, Err(CudaError::IllegalInstruction)),
    (CUresult::CUDA_ERROR_MISALIGNED_ADDRESS, Err(CudaError::MisalignedAddress)),
    (CUresult::CUDA_ERROR_LAUNCH_FAILED, Err(CudaError::LaunchFailed)),
    (CUresult::CUDA_ERROR_NOT_SUPPORTED, Err(CudaError::NotSupported)),
];

/// Newer drivers have codes that `CUresult` lacks, and making one of those would be undefined.
fn status(code: Option<c_uint>) -> CUresult {
    let Some(code) = code else { return CUresult::CUDA_ERROR_NO_DEVICE };
    STATUSES.iter().map(|known| known.0).find(|&known| known as c_uint == code).unwrap_or_else(|| {
        UNNAMED_CODE.set(code);
        CUresult::CUDA_ERROR_UNKNOWN
    })
}

pub fn check(status: CUresult) -> CudaResult<()> {
    STATUSES.iter().find(|known| known.0 == status).map_or(Err(CudaError::UnknownError), |known| known.1)
}

forward! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: Pointer);
    cuGetErrorString(error: c_uint, text: Pointer);
    cuDeviceGet(device: Pointer, ordinal: c_int);
    cuDeviceGetCount(count: Pointer);
    cuDeviceGetName(name: Pointer, length: c_int, device: c_int);
    cuDeviceGetAttribute(value: Pointer, attribute: c_uint, device: c_int);
    cuDevicePrimaryCtxRetain(context: Pointer, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxSetCurrent(context: Pointer);
    cuModuleLoadDataEx(module: Pointer, image: Pointer, count: c_uint, options: Pointer, values: Pointer);
    cuModuleUnload(module: Pointer);
    cuModuleGetFunction(function: Pointer, module: Pointer, name: *const c_char);
    cuFuncSetAttribute(function: Pointer, attribute: c_uint, value: c_int);
    cuStreamCreateWithPriority(stream: Pointer, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: Pointer);
    cuStreamSynchronize(stream: Pointer);
    cuStreamWaitEvent(stream: Pointer, event: Pointer, flags: c_uint);
    cuMemGetInfo_v2(free: Pointer, total: Pointer);
    cuMemAlloc_v2(address: Pointer, bytes: usize);
    cuMemsetD8_v2(address: u64, value: u8, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemAllocHost_v2(address: Pointer, bytes: usize);
    cuMemFreeHost(address: Pointer);
    cuEventCreate(event: Pointer, flags: c_uint);
    cuEventRecord(event: Pointer, stream: Pointer);
    cuEventSynchronize(event: Pointer);
    cuEventElapsedTime(milliseconds: Pointer, start: Pointer, end: Pointer);
    cuEventDestroy_v2(event: Pointer);
    cuMemcpyHtoDAsync_v2(destination: u64, source: Pointer, bytes: usize, stream: Pointer);
    cuMemcpyDtoHAsync_v2(destination: Pointer, source: u64, bytes: usize, stream: Pointer);
    cuStreamBeginCapture_v2(stream: Pointer, mode: c_uint);
    cuStreamEndCapture(stream: Pointer, graph: Pointer);
    cuGraphLaunch(graph: Pointer, stream: Pointer);
    cuGraphDestroy(graph: Pointer);
    cuGraphExecDestroy(graph: Pointer);
    cuGraphInstantiateWithFlags(executable: Pointer, graph: Pointer, flags: u64);
    cuLaunchKernelEx(config: Pointer, function: Pointer, arguments: Pointer, extra: Pointer);
}

/// Makes a captured graph executable.
///
/// # Safety
///
/// The graph is alive.
pub unsafe fn instantiate(graph: CUgraph) -> CudaResult<CUgraphExec> {
    let mut executable: CUgraphExec = null_mut();
    // SAFETY: the caller's graph, and a pointer to a live handle.
    check(unsafe { cuGraphInstantiateWithFlags((&raw mut executable).cast(), graph.cast(), 0) }).map(|()| executable)
}

/// Makes the second stream wait for all that the first has been given.
///
/// # Safety
///
/// Both streams are alive.
pub unsafe fn order(first: CUstream, second: CUstream) -> CudaResult<()> {
    const WITHOUT_TIMING: c_uint = 2;
    let mut event: Pointer = null_mut();
    // SAFETY: the caller's streams, and the driver keeps an event for as long as one waits for it.
    unsafe {
        check(cuEventCreate((&raw mut event).cast(), WITHOUT_TIMING))?;
        let ordered =
            check(cuEventRecord(event, first.cast())).and_then(|()| check(cuStreamWaitEvent(second.cast(), event, 0)));
        ordered.and(check(cuEventDestroy_v2(event)))
    }
}

/// The shape of a launch.
pub struct Launch {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Programmatic dependent launch: the kernel may start before its predecessor in the stream has ended.
    pub may_overlap: bool,
}

/// Launches a kernel.
///
/// # Safety
///
/// The arguments are those that the function takes, and meet its contract.
pub unsafe fn launch(
    function: CUfunction,
    Launch { blocks, threads, shared_bytes, may_overlap }: Launch,
    stream: &Stream,
    arguments: &mut [Pointer],
) -> CudaResult<()> {
    /// `CUlaunchConfig`, which is newer than cust's bindings.
    #[repr(C)]
    struct Config {
        shape: [c_uint; 7],
        stream: Pointer,
        attributes: *const [u64; 9],
        count: c_uint,
    }
    const PROGRAMMATIC_STREAM_SERIALIZATION: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];

    let mut config = Config {
        shape: [blocks, 1, 1, threads, 1, 1, shared_bytes],
        stream: stream.as_inner().cast(),
        attributes: &PROGRAMMATIC_STREAM_SERIALIZATION,
        count: may_overlap.into(),
    };
    // SAFETY: the caller's contract, and the layout is that of the driver's header.
    check(unsafe {
        cuLaunchKernelEx((&raw mut config).cast(), function.cast(), arguments.as_mut_ptr().cast(), null_mut())
    })
}

/// Encodes the TMA tensor map of a matrix, for swizzled boxes of `box_rows` by 128 bytes.
pub fn tensor_map(matrix: &Matrix, box_rows: u32) -> CudaResult<TensorMap> {
    tensor_map_of_width(matrix, box_rows, 128)
}

/// The same for boxes of 16, 32, 64 or 128 bytes, each with the swizzle of that width.
pub fn tensor_map_of_width(matrix: &Matrix, box_rows: u32, box_bytes: u32) -> CudaResult<TensorMap> {
    #[repr(align(64))]
    struct Aligned(TensorMap);
    type Pair<T> = *const [T; 2];
    // `cuTensorMapEncodeTiled`, which is newer than cust's bindings.
    type Encode = unsafe extern "C" fn(
        *mut TensorMap,
        c_uint,
        c_uint,
        u64,
        Pair<u64>,
        *const u64,
        Pair<u32>,
        Pair<u32>,
        c_uint,
        c_uint,
        c_uint,
        c_uint,
    ) -> c_uint;
    const UINT8: c_uint = 0;
    const FLOAT32: c_uint = 7;
    const BFLOAT16: c_uint = 9;
    const NOT_INTERLEAVED: c_uint = 0;
    const L2_PROMOTION_256: c_uint = 3;
    const PAD_WITH_ZEROS: c_uint = 0;
    static ENCODE: OnceLock<Option<Encode>> = OnceLock::new();

    // SAFETY: the signature is the one in the driver's header.
    let encode = ENCODE.get_or_init(|| unsafe { find("cuTensorMapEncodeTiled") }).ok_or(CudaError::NotSupported)?;
    // The driver numbers the swizzles from none, for 16 bytes, up.
    let swizzle = (box_bytes / 16).ilog2();
    let mut map = Aligned(TensorMap([0; 16]));
    // SAFETY: every pointer is to a live value of the length that rank 2 needs.
    check(status(Some(unsafe {
        encode(
            &mut map.0,
            [UINT8, BFLOAT16, FLOAT32][matrix.dtype.bytes().ilog2() as usize],
            2,
            matrix.address,
            &[matrix.cols, matrix.rows],
            &(matrix.stride * matrix.dtype.bytes()),
            &[box_bytes / matrix.dtype.bytes() as u32, box_rows],
            &[1, 1],
            NOT_INTERLEAVED,
            swizzle,
            L2_PROMOTION_256,
            PAD_WITH_ZEROS,
        )
    })))?;
    Ok(map.0)
}
