//! An NVIDIA GPU, through the driver alone.

mod attention;
mod driver;
mod errors;
mod graphs;
mod kernels;
mod linear;
mod memory;
mod nccl;
mod pinned;
mod profile;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::Arc;

use cust::context::Context;
use cust::device::DeviceAttribute;
use cust::error::{CudaError, CudaResult};
use cust::event::{Event, EventFlags};
use cust::memory::{DeviceBuffer, mem_get_info};
use cust::stream::{Stream, StreamFlags, StreamWaitEventFlags};
use cust::{CudaFlags, sys};
use errors::{Explain, describe};
use graphs::Graphs;
pub use kernels::Build;
use kernels::{Kernels, OVER_HALF_SHARED_BYTES};
use memory::CardMemory;
pub use nccl::Nccl;
use pinned::PinnedStaging;
use profile::Profile;
use tb_kernels::ops::{Activate, AnyLinear, AttentionPlan, GatedGemm, Gemm, GemmPlan, GemmWgmma, LinearWgmma};
use tb_kernels::{Entry, Fusion, HALF_SHARED_BYTES, Kernel, Workspace};

use super::gpu::{self, Launcher, by_layout};
use super::host_memory::free_host_bytes;
use crate::device::{Device, DeviceInfo, Op};
use crate::types::{Error, Result, human_bytes};

/// The oldest driver, as CUDA versions count, that assembles our PTX.
const OLDEST_DRIVER: i32 = 12_000;
/// The oldest driver that has the sparse `wgmma` of the Hopper build, and lets the kernels of a graph overlap.
const HOPPER_DRIVER: i32 = 12_030;

/// When a kernel starts, in a graph whose kernels may overlap.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    /// Once its predecessor has ended.
    After,
    /// Before that, even if it then leaves no half of a multiprocessor to the next kernel.
    Early,
    /// Before that, unless it takes half a multiprocessor and its predecessor has not left one.
    EarlyIfBeside,
}

/// One card. It stays on the thread that opened it.
pub struct Cuda {
    info: DeviceInfo,
    multiprocessors: u32,
    /// The shared memory of one multiprocessor.
    shared_bytes: u32,
    /// Dropped before the kernels and the arena, which its graph refers to.
    graphs: Graphs,
    /// Whether the kernels that are being launched may start before their predecessors end.
    overlaps: Cell<bool>,
    /// Whether the last kernel has left half of each multiprocessor free.
    left_half: Cell<bool>,
    /// It is there if `TB_PROFILE` names its file.
    profile: Option<Profile>,
    kernels: Kernels,
    arena: Option<DeviceBuffer<u8>>,
    /// Holds the partial results of a split-K GEMM.
    split_k_workspace: DeviceBuffer<u8>,
    workspace: DeviceBuffer<u8>,
    staging: RefCell<PinnedStaging>,
    stream: Stream,
    /// The stream for copies that run beside the kernels.
    copy_stream: Stream,
    /// Dropped last, because the other fields need it while they are dropped.
    _context: Context,
}

/// The driver's CUDA version, such as 12040 for 12.4, if there is a driver.
pub fn driver_version() -> Option<i32> {
    ask_version().ok()
}

fn ask_version() -> CudaResult<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    driver::check(unsafe { sys::cuDriverGetVersion(&mut version) }).map(|()| version)
}

/// The cards that this process sees.
pub fn card_count() -> Result<u32> {
    let refuse = |reason: String| Err(Error::Device(reason));
    match ask_version() {
        Err(CudaError::NoDevice) => refuse("no NVIDIA driver was found".into()),
        Err(error) => refuse(describe(error)),
        Ok(..OLDEST_DRIVER) => refuse("the NVIDIA driver is older than version 525".into()),
        Ok(_) => cust::init(CudaFlags::empty())
            .and_then(|()| cust::device::Device::num_devices())
            .or_else(|error| refuse(format!("the NVIDIA driver found no usable GPU: {}", describe(error)))),
    }
}

impl Cuda {
    /// Opens a card, with the best build of the kernels for it unless one is named.
    pub fn open(ordinal: u32, build: Option<Build>) -> Result<Self> {
        let (count, refuse) = (card_count()?, |reason: String| Err(Error::Device(reason)));
        if count <= ordinal {
            return refuse(format!("there is no cuda:{ordinal} among {count} GPUs"));
        }
        let card = cust::device::Device::get_device(ordinal).doing("opening it")?;
        let attribute = |which| card.get_attribute(which).doing("describing itself");
        let name = card.name().doing("describing itself")?;
        let capability =
            (attribute(DeviceAttribute::ComputeCapabilityMajor)?, attribute(DeviceAttribute::ComputeCapabilityMinor)?);
        let suits = |build: &Build| {
            build.runs_on(capability) && (*build == Build::Sm80 || driver_version() >= Some(HOPPER_DRIVER))
        };
        let Some(build) =
            build.map_or([Build::Sm90a, Build::Sm80].into_iter().find(suits), |build| Some(build).filter(suits))
        else {
            let (major, minor) = capability;
            return refuse(format!("{name} (sm_{major}{minor}) cannot run these kernels; they need Ampere or later"));
        };
        let context = Context::new(card).doing("opening it")?;
        let workspace_bytes = if build == Build::Sm90a { GemmPlan::WORKSPACE_BYTES } else { 0 };
        // SAFETY: any bytes are a valid `u8`, and the host never reads device memory directly.
        let split_k_workspace = unsafe { DeviceBuffer::uninitialized(workspace_bytes as usize) }.doing("opening it")?;
        let multiprocessors = attribute(DeviceAttribute::MultiprocessorCount)? as u32;
        let workspace = DeviceBuffer::zeroed(Workspace::bytes(multiprocessors) as usize).doing("opening it")?;
        let staging = PinnedStaging::new().doing("pinning memory")?.into();
        let memory = CardMemory {
            free: mem_get_info().doing("describing itself")?.0 as u64,
            is_unified: attribute(DeviceAttribute::Integrated)? != 0,
            // The driver limits a kernel's time exactly when a display waits for the card.
            drives_display: attribute(DeviceAttribute::KernelExecTimeout)? != 0,
        };
        let shared_bytes = attribute(DeviceAttribute::MaxSharedMemoryPerMultiprocessor)? as u32;
        let pretended = std::env::var("TB_SHARED_KIB").ok().and_then(|kib| kib.parse::<u32>().ok()?.checked_mul(1024));
        Ok(Self {
            info: DeviceInfo {
                id: format!("cuda:{ordinal}"),
                name: format!("{name}, {build} kernels"),
                arithmetic: format!("{name}, {build}"),
                is_gpu: true,
                packs_from: if build == Build::Sm90a { 2048 } else { u64::MAX },
                expands_above: if build == Build::Sm90a { 2048 } else { 256 },
                has_fp8: build == Build::Sm90a,
                free_bytes: Some(memory.usable(free_host_bytes())),
                has_own_memory: !memory.is_unified,
            },
            multiprocessors,
            shared_bytes: pretended.unwrap_or(shared_bytes),
            graphs: Graphs::default(),
            overlaps: Cell::new(false),
            left_half: Cell::new(false),
            profile: std::env::var_os("TB_PROFILE").map(|path| Profile::new(path.as_ref())).transpose()?,
            kernels: Kernels::new(build),
            arena: None,
            split_k_workspace,
            workspace,
            staging,
            stream: Stream::new(StreamFlags::DEFAULT, None).doing("opening a stream")?,
            copy_stream: Stream::new(StreamFlags::NON_BLOCKING, None).doing("opening a stream")?,
            _context: context,
        })
    }

    /// Whether it runs the Hopper build.
    fn is_hopper(&self) -> bool {
        self.kernels.build() == Build::Sm90a
    }

    /// Launches a kernel once its predecessor has ended.
    ///
    /// # Safety
    ///
    /// The arguments meet the contract of [`Kernel::run`], and any tensor maps among them describe live matrices.
    unsafe fn launch_entry<E: Entry>(&self, arguments: &E) -> Result<()> {
        // SAFETY: the caller meets the same contract.
        unsafe { self.start(arguments, Start::After) }
    }

    /// # Safety
    ///
    /// The contract of [`Self::launch_entry`] holds, and a kernel that may overlap its predecessor waits for it
    /// before it touches memory.
    unsafe fn start<E: Entry>(&self, arguments: &E, start: Start) -> Result<()> {
        let blocks = match i32::try_from(arguments.blocks()) {
            Ok(0) => return Ok(()),
            Ok(blocks) => blocks as u32,
            Err(_) => return Err(Error::Internal(format!("{} needs more blocks than a grid holds", E::NAME))),
        };
        let function = self.kernels.function::<E>()?;
        let mut pointers = [std::ptr::from_ref(arguments).cast_mut().cast::<c_void>()];
        // A block takes the first place that is free. After any other kernel, two blocks of such a one would end up on
        // some multiprocessors and none on others, and so would those of all that follow it. So it must then either wait,
        // or ask for more than half.
        let takes_half = E::TAKES_HALF && self.overlaps.get() && blocks == self.multiprocessors;
        let may_overlap = start != Start::After && self.overlaps.get();
        let (may_overlap, shared_bytes) = match (takes_half, self.left_half.get(), start) {
            (false, ..) => (may_overlap, E::SHARED_BYTES),
            (true, false, Start::Early) => (may_overlap, OVER_HALF_SHARED_BYTES),
            (true, left_half, _) => (may_overlap && left_half, HALF_SHARED_BYTES),
        };
        self.left_half.set(takes_half && shared_bytes == HALF_SHARED_BYTES);
        let shape = driver::Launch { blocks, threads: E::THREADS, shared_bytes, may_overlap };
        // SAFETY: the entry takes this one struct, which the driver copies; the rest is the caller's contract.
        unsafe { driver::launch(function, shape, &self.stream, &mut pointers) }.doing(E::NAME)
    }

    /// # Safety
    ///
    /// The contract of [`Self::launch_entry`] holds for the plan, if there is one.
    unsafe fn launch_planned<E: Entry>(&self, plan: CudaResult<E>) -> Result<()> {
        // SAFETY: the caller meets the same contract.
        unsafe { self.launch_entry(&plan.doing("planning a kernel")?) }
    }

    /// Launches a GEMM by `wgmma`, and its split-K reduction if it has one.
    ///
    /// # Safety
    ///
    /// The GEMM meets the contract of [`Kernel::run`], and [`GemmPlan`] supports it.
    unsafe fn launch_gemm(&self, gemm: &Gemm) -> Result<()> {
        let workspace = self.split_k_workspace.as_device_ptr().as_raw();
        let width = GemmPlan::best_width(gemm, self.multiprocessors);
        let (plan, reduction) =
            GemmPlan::new(gemm, width, self.multiprocessors, workspace, driver::tensor_map).doing("planning a GEMM")?;
        // SAFETY: the caller's contract, and both were planned from this GEMM, this width and this workspace.
        unsafe {
            match width {
                128 => by_layout!(gemm, GemmWgmma<128>(plan), self.launch_entry),
                192 => by_layout!(gemm, GemmWgmma<192>(plan), self.launch_entry),
                _ => by_layout!(gemm, GemmWgmma<256>(plan), self.launch_entry),
            }?;
            reduction.map_or(Ok(()), |reduction| self.launch_entry(&reduction))
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // A copy may still use the pinned buffers. If the card has failed, that was reported, and none does.
        self.copy_stream.synchronize().and(self.stream.synchronize()).ok();
    }
}

impl Launcher for Cuda {
    fn multiprocessors(&self) -> u32 {
        self.multiprocessors
    }

    fn shared_bytes(&self) -> u32 {
        self.shared_bytes
    }

    fn workspace(&self) -> Workspace {
        Workspace::at(self.workspace.as_device_ptr().as_raw(), self.multiprocessors)
    }

    fn timed(&self, ops: &[Op], launch: impl FnOnce() -> Result<usize>) -> Result<usize> {
        match &self.profile {
            Some(profile) => profile.time(&self.stream, ops, launch),
            None => launch(),
        }
    }

    unsafe fn launch<K: Kernel>(&self, kernel: &K) -> Result<()> {
        // SAFETY: the caller's contract, and every `Kernel` of the Hopper build waits for its predecessor.
        unsafe { self.start(kernel, Start::Early) }
    }

    unsafe fn launch_native(&self, op: &Op) -> Option<Result<()>> {
        let (count, of_width) = (self.multiprocessors, driver::tensor_map_of_width);
        // SAFETY: the caller's contract, and each kernel is planned from an operation that it supports.
        Some(unsafe {
            match op {
                _ if !self.is_hopper() => return None,
                Op::Gemm(op) if GemmPlan::supports(op) => self.launch_gemm(op),
                Op::Linear(op) if LinearWgmma::<false, true>::supports(op) => {
                    self.launch_planned(LinearWgmma::new(op, count, of_width))
                }
                Op::Fp8Linear(op) if LinearWgmma::<true, false>::supports(&op.codes_as_linear()) => {
                    self.launch_planned(LinearWgmma::<true, false>::for_fp8(op, count, of_width))
                }
                Op::Fp8Linear(op) if LinearWgmma::<true, true>::supports(&op.codes_as_linear()) => {
                    self.launch_planned(LinearWgmma::<true, true>::for_fp8(op, count, of_width))
                }
                Op::GroupedLinear(op) => self.grouped(op)?,
                Op::Attention(op) if AttentionPlan::supports(op) => self.attention(op),
                Op::AttentionBackward(op) if op.suits_wgmma() => self.attention_backward(op),
                _ => return None,
            }
        })
    }

    unsafe fn launch_gemv(&self, op: &AnyLinear, fusion: Fusion) -> Option<Result<()>> {
        // SAFETY: the caller meets the same contract.
        unsafe { if self.is_hopper() { self.tma_gemv(op, fusion) } else { gpu::portable_gemv(self, op, fusion) } }
    }

    unsafe fn launch_gated(&self, gemm: &Gemm, activate: &Activate) -> Option<Result<()>> {
        let count = self.multiprocessors;
        // SAFETY: the caller's contract, and the kernel is planned from a pair that it supports.
        (self.is_hopper() && GatedGemm::supports(gemm, activate, count))
            .then(|| unsafe { self.launch_planned(GatedGemm::new(gemm, activate, count, driver::tensor_map)) })
    }

    unsafe fn launch_native_stream_k(&self, op: &AnyLinear) -> Option<Result<()>> {
        // SAFETY: the caller meets the same contract.
        self.is_hopper().then(|| unsafe { self.stream_k(op) })?
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        self.synchronize()?;
        (self.graphs, self.arena) = (Graphs::default(), None);
        // SAFETY: any bytes are a valid `u8`, and the host never reads device memory directly.
        let arena = unsafe { DeviceBuffer::uninitialized(bytes as usize) };
        Ok(self.arena.insert(arena.doing(&format!("allocating {}", human_bytes(bytes)))?).as_device_ptr().as_raw())
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the caller meets the same contract.
        self.timed(std::slice::from_ref(op), || unsafe { gpu::execute(self, op) }.map(|()| 1)).map(drop)
    }

    unsafe fn execute_all(&self, ops: &[Op]) -> Result<()> {
        // SAFETY: the caller meets the same contract.
        unsafe { gpu::execute_all(self, ops) }
    }

    unsafe fn repeat(&self, ops: &Arc<[Op]>) -> Result<()> {
        // A graph's kernels overlap, so they have no times of their own.
        if self.profile.is_some() {
            // SAFETY: the caller meets the same contract.
            return unsafe { self.execute_all(ops) };
        }
        self.graphs.launch(ops, &self.stream, |is_captured| {
            self.overlaps.set(is_captured && self.is_hopper() && gpu::keeps_its_weights(ops));
            self.left_half.set(true);
            // SAFETY: the caller meets the same contract.
            let launched = unsafe { gpu::execute_all(self, ops) };
            self.overlaps.set(false);
            launched
        })
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        if bytes.len() >= PinnedStaging::MIN_BYTES {
            // SAFETY: the caller's contract, and dropping synchronizes.
            return unsafe { self.staging.borrow_mut().upload(&self.stream, address, bytes) }.doing("receiving data");
        }

        // SAFETY: the destination is the caller's contract. The driver has read pageable memory when it returns.
        let status =
            unsafe { sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream.as_inner()) };
        driver::check(status).doing("receiving data")
    }

    unsafe fn upload_early(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let upload = || {
            // SAFETY: the caller's contract, and dropping synchronizes both streams.
            unsafe { self.staging.borrow_mut().upload(&self.copy_stream, address, bytes) }?;
            let arrived = Event::new(EventFlags::DISABLE_TIMING)?;
            arrived.record(&self.copy_stream)?;
            self.stream.wait_event(arrived, StreamWaitEventFlags::DEFAULT)
        };
        upload().doing("receiving data")
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if bytes.len() >= PinnedStaging::MIN_BYTES {
            // SAFETY: the caller's contract, and dropping synchronizes.
            return unsafe { self.staging.borrow_mut().download(&self.stream, address, bytes) }.doing("sending data");
        }

        let (destination, stream) = (bytes.as_mut_ptr().cast(), self.stream.as_inner());
        // SAFETY: the source is the caller's contract, and `bytes` stays borrowed until the copy has finished.
        driver::check(unsafe { sys::cuMemcpyDtoHAsync_v2(destination, address, bytes.len(), stream) })
            .doing("sending data")?;
        self.synchronize()
    }

    unsafe fn download_early(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's contract, and dropping synchronizes both streams.
        unsafe { self.staging.borrow_mut().download(&self.copy_stream, address, bytes) }.doing("sending data")
    }

    unsafe fn order_with(&self, foreign: u64, comes_first: bool) -> Result<()> {
        // The default stream keeps its order with ours by itself.
        if foreign == 0 {
            return Ok(());
        }
        let streams = [self.stream.as_inner(), std::ptr::without_provenance_mut(foreign as usize)];
        // SAFETY: both streams are alive.
        unsafe { driver::order(streams[usize::from(!comes_first)], streams[usize::from(comes_first)]) }
            .doing("ordering streams")
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().doing("computing")
    }
}
