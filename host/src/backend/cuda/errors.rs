//! The driver's error codes, each with its cause and a remedy.

use std::cell::Cell;
use std::ffi::c_uint;

use cust::error::{CudaError, CudaResult};

use crate::types::{Error, Result};

thread_local! {
    /// The code of this thread's last failure that cust has no name for, and so passes on as `UnknownError`.
    pub static UNNAMED_CODE: Cell<c_uint> = const { Cell::new(UNKNOWN) };
}

const UNKNOWN: c_uint = 999;
const USUAL_REMEDY: &str = "`tb-prune doctor` tests the card, and --device cpu avoids it";

/// The failures that come from how a machine is set up, by their `CUresult`.
const SETUP_FAULTS: [(c_uint, &str, &str); 10] = [
    (
        34,
        "the libcuda.so.1 that was found is the CUDA toolkit's stub, and no driver",
        "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH",
    ),
    (
        46,
        "the GPU is busy or unavailable",
        "wait for the process that holds it in exclusive mode, which nvidia-smi shows, or name another with --device",
    ),
    (
        221,
        "the driver's PTX compiler, libnvidia-ptxjitcompiler, is missing",
        "install all of the driver's libraries; in a container, NVIDIA_DRIVER_CAPABILITIES must include compute",
    ),
    (222, "the driver is too old for these kernels' PTX", "upgrade the NVIDIA driver"),
    (223, "compiling PTX is switched off", "unset CUDA_DISABLE_PTX_JIT"),
    (304, "the system denied the driver a call", "check that this user or container may open /dev/nvidia*"),
    (
        802,
        "the system is not ready for CUDA, as on an NVSwitch machine without its fabric manager",
        "start nvidia-fabricmanager, in the driver's own version",
    ),
    (
        803,
        "libcuda.so.1 and the kernel's NVIDIA module have different versions",
        "reboot after a driver upgrade, or take the other libcuda out of LD_LIBRARY_PATH",
    ),
    (
        804,
        "a CUDA forward-compatibility package is in use, and this GPU does not support those",
        "take its `compat` folder out of the library path, or upgrade the host's driver",
    ),
    (UNKNOWN, "the driver does not say why", "if the machine has been suspended, reload the nvidia_uvm module"),
];

/// A failure's cause, and then what to try.
pub fn describe(error: CudaError) -> String {
    match error {
        CudaError::OutOfMemory => "it is out of memory; free the card's memory, or lower --samples or --seq-len".into(),
        CudaError::NoDevice => "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES".into(),
        CudaError::UnknownError => {
            let code = UNNAMED_CODE.get();
            match SETUP_FAULTS.iter().find(|fault| fault.0 == code) {
                Some((_, cause, remedy)) => format!("{cause} (CUDA error {code}); {remedy}"),
                None => format!("CUDA error {code}; {USUAL_REMEDY}"),
            }
        }
        other => format!("{other:?}; {USUAL_REMEDY}"),
    }
}

/// Turns a driver's failure into an error that says what was being done, and what to try.
pub trait Explain<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T> Explain<T> for CudaResult<T> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| Error::Device(format!("the GPU failed while {what}: {}", describe(error))))
    }
}
