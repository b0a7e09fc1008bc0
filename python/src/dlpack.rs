//! Reading a DLPack capsule. It is only borrowed: its producer frees it when Python drops it.

use std::ffi::c_void;

use pyo3::prelude::*;
use tb_prune_host::internals::{DType, Matrix};
use tb_prune_host::{DeviceChoice, Error};

use crate::errors::raise;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const [i64; 2],
    strides: *const [i64; 2],
    byte_offset: u64,
}

/// The matrix in a capsule, by its device's own address. It is valid while the capsule lives.
pub fn matrix(capsule: &Bound<'_, PyAny>, device: DeviceChoice) -> PyResult<Matrix> {
    const CPU: i32 = 1;
    const CUDA: i32 = 2;
    const PINNED: i32 = 3;
    let refuse = |why: &str| raise(Error::Usage(format!("an array {why}")));
    // SAFETY: Python checks that it is a capsule of this name, which DLPack reserves for that struct.
    let tensor =
        unsafe { pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dltensor".as_ptr()).cast::<Tensor>().as_ref() };
    let tensor = tensor.ok_or_else(|| PyErr::fetch(capsule.py()))?;
    match (tensor.device, device) {
        ([CPU | PINNED, _], DeviceChoice::Cpu) => {}
        ([CUDA, own], DeviceChoice::Cuda(ordinal)) if own as u32 == ordinal => {}
        _ => return Err(refuse("is on another device than the others; move it")),
    }
    let dtype = match (tensor.code, tensor.bits, tensor.lanes, tensor.dimensions) {
        (2, 32, 1, 2) => DType::F32,
        (2, 16, 1, 2) => DType::F16,
        (4, 16, 1, 2) => DType::Bf16,
        (0, 16, 1, 2) => DType::U16,
        (0, 32, 1, 2) => DType::U32,
        _ => return Err(refuse("must be a matrix of float32, float16 or bfloat16")),
    };
    // SAFETY: it has two dimensions, and its strides are either as many or null.
    let ([rows, cols], strides) = unsafe { (*tensor.shape, tensor.strides.as_ref()) };
    let [stride, step] = strides.copied().unwrap_or([cols, 1]);
    if (cols > 1 && step != 1) || (rows > 1 && stride < cols) {
        return Err(refuse("must have contiguous rows"));
    }
    let (address, stride) =
        (tensor.data.expose_provenance() as u64 + tensor.byte_offset, if rows > 1 { stride } else { cols.max(stride) });
    Ok(Matrix { address, rows: rows as u64, cols: cols as u64, stride: stride as u64, dtype })
}
