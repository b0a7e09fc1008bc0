//! What a kernel is: an argument struct that knows its own launch shape and its threads' code.

use crate::intrinsics::{block_index, thread_index};
use crate::reduce::RowReducer;

/// The launch shape of a kernel, which host and device share. Grids and blocks have one dimension.
pub trait Entry: Copy {
    /// The name of its `.entry` in the PTX.
    const NAME: &'static str;
    /// Threads in a block.
    const THREADS: u32;
    /// Bytes of shared memory for a block.
    const SHARED_BYTES: u32;
    /// Whether a block takes at most half a multiprocessor, so that on Hopper a block of the next such kernel can start
    /// beside it. That needs a grid of one block for each multiprocessor, and [`HALF_SHARED_BYTES`] in every launch.
    const TAKES_HALF: bool;

    /// Blocks in the grid.
    fn blocks(&self) -> u64;
}

/// A kernel that every supported card, and the simulator, can run.
pub trait Kernel: Entry {
    /// The code of one thread.
    ///
    /// # Safety
    ///
    /// Each matrix among the arguments is allocated in full and has the shape and type that its field documents, no
    /// output overlaps another argument, and the launch has the shape that [`Entry`] gives.
    unsafe fn run(&self);

    /// Gives hints to the cache. Hopper may run this beside earlier kernels, so what it reads may be stale.
    ///
    /// # Safety
    ///
    /// The arguments meet the contract of [`Kernel::run`], except that earlier kernels may still be writing the
    /// matrices. It must store nothing.
    #[inline(always)]
    unsafe fn prefetch(&self) {}
}

/// A kernel with a thread for each item. Where they never cooperate, a plain loop over the items is the same computation.
pub trait PerItem: Copy {
    /// Rows, and items in each row.
    fn extent(&self) -> (u64, u64);

    /// Computes one item.
    ///
    /// # Safety
    ///
    /// The arguments meet the contract of [`Kernel::run`], the item lies within [`Self::extent`], and no other thread
    /// computes it.
    unsafe fn item(&self, row: u64, index: u64);
}

/// A kernel that takes a row at a time, written once for any [`RowReducer`].
pub trait PerRow: Kernel {
    /// Rows, and columns in each.
    fn extent(&self) -> (u64, u64);

    /// Computes one row.
    ///
    /// # Safety
    ///
    /// The arguments meet the contract of [`Kernel::run`], the row lies within [`Self::extent`], and just the threads
    /// of one `T` call it for that row.
    unsafe fn row<T: RowReducer>(&self, row: u64);
}

/// Gives each thread of the grid one item.
///
/// # Safety
///
/// The contract of [`Kernel::run`] holds.
#[inline(always)]
pub(crate) unsafe fn run_own_item<K: PerItem + Kernel>(kernel: &K) {
    let id = u64::from(block_index()) * u64::from(K::THREADS) + u64::from(thread_index());
    let (rows, items) = kernel.extent();
    if id < rows * items {
        let row = if rows == 1 { 0 } else { id / items.max(1) };
        kernel.item(row, id - row * items);
    }
}

/// Emits a PTX entry point. `cargo ptx` compiles one file of `ops` at a time, and redefines this macro as empty for the
/// other files that it imports.
macro_rules! ptx_entry {
    ($name:ident($args:ident: $type:ty) $body:block) => {
        /// # Safety
        ///
        /// The launch has the shape that `Entry` gives, and the argument meets the contract of the kernel's `run`.
        #[cfg(target_arch = "nvptx64")]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name($args: $type) $body
    };
}

/// The most shared memory that Hopper gives a block.
pub(crate) const MAX_SHARED_BYTES: u32 = 227 << 10;
/// The most that lets two blocks share one of its multiprocessors.
pub const HALF_SHARED_BYTES: u32 = 113 << 10;
/// The shared memory that every card from Ampere on can give a block.
pub(crate) const PORTABLE_SHARED_BYTES: u32 = 99 << 10;

/// Implements [`Entry`].
macro_rules! launch_shape {
    (
        $name:ident: $args:ty, threads = $threads:expr, shared = $shared:expr, takes_half = $takes_half:expr,
        blocks = |$this:ident| $blocks:expr
    ) => {
        impl $crate::Entry for $args {
            const NAME: &'static str = stringify!($name);
            const THREADS: u32 = $threads;
            const SHARED_BYTES: u32 = $shared;
            const TAKES_HALF: bool = $takes_half;

            fn blocks(&self) -> u64 {
                let $this = self;
                $blocks
            }
        }

        const _: () = {
            let threads = <$args as $crate::Entry>::THREADS;
            assert!(threads.is_multiple_of($crate::intrinsics::WARP) && threads <= 1024, "a block is 1 to 32 warps");
            // Naming the size also runs the assertions of whatever computes it, which a GPU build would otherwise skip.
            let shared = <$args as $crate::Entry>::SHARED_BYTES;
            assert!(shared <= $crate::launch::MAX_SHARED_BYTES, "no card gives a block so much shared memory");
        };
    };
}

/// Declares a kernel's PTX entry point and its [`Entry`].
///
/// `resident` is the number of blocks that must fit on a multiprocessor, which caps the registers.
macro_rules! entry {
    (
        $name:ident: $args:ty, threads = $threads:expr, resident = $resident:expr, shared = $shared:expr,
        $(takes_half = $takes_half:literal,)? blocks = |$this:ident| $blocks:expr
    ) => {
        launch_shape!($name: $args, threads = $threads, shared = $shared, takes_half = false $(|| $takes_half)?,
            blocks = |$this| $blocks);
        const _: () = assert!(
            <$args as $crate::Entry>::SHARED_BYTES <= $crate::launch::PORTABLE_SHARED_BYTES,
            "every card must have the shared memory for it"
        );

        ptx_entry!($name(args: $args) {
            $crate::intrinsics::launch_bounds::<{ $threads }, { $resident }>();
            if cfg!(target_feature = "sm_90a") && <$args as $crate::Entry>::TAKES_HALF {
                // Each quarter of a multiprocessor has 512 registers a lane, of which three warps of a GEMV take 288.
                $crate::intrinsics::register_limit::<{ (512 - 288) / ($threads as u32).div_ceil(128) }>();
            }

            #[cfg(target_feature = "sm_90a")]
            {
                $crate::intrinsics::hopper::launch_dependent_grids();
                $crate::Kernel::prefetch(&args);
                $crate::intrinsics::wait_for_prior_grid();
            }
            $crate::Kernel::run(&args);
        });
    };
}

/// Declares the entry point and the [`Entry`] of a persistent Hopper kernel whose argument starts with tensor maps.
///
/// `run` is an `unsafe fn(&Args, Params)` that exists only in the sm_90a build.
macro_rules! tma_entry {
    (
        $name:ident: $args:ty, threads = $threads:expr, resident = $resident:expr, cluster = $cluster:expr,
        shared = $shared:expr, blocks = |$this:ident| $blocks:expr, run = $run:path
    ) => {
        launch_shape!($name: $args, threads = $threads, shared = $shared, takes_half = $resident == 2,
            blocks = |$this| $blocks);

        #[cfg(target_feature = "sm_90a")]
        ptx_entry!($name(args: $args) {
            $crate::intrinsics::launch_bounds::<{ $threads }, { $resident }>();
            $crate::intrinsics::hopper::cluster_size::<{ $cluster }>();
            $run(&args, $crate::intrinsics::hopper::params_of!($name));
        });
    };
}

/// Declares the entry point of a [`PerItem`] kernel.
macro_rules! per_item_entry {
    ($name:ident: $args:ty) => {
        per_item_entry!($name: $args, resident = 4);
    };
    ($name:ident: $args:ty, resident = $resident:expr) => {
        per_item_entry!($name: $args, threads = 256, resident = $resident);
    };
    ($name:ident: $args:ty, threads = $threads:literal, resident = $resident:expr) => {
        entry!($name: $args, threads = $threads, resident = $resident, shared = 0, blocks = |this| {
            let (rows, items) = $crate::PerItem::extent(this);
            (rows * items).div_ceil($threads)
        });

        impl $crate::Kernel for $args {
            #[inline(always)]
            unsafe fn run(&self) {
                $crate::launch::run_own_item(self);
            }
        }
    };
}

/// Declares the entry point of a [`PerRow`] kernel, which gives each row to a warp.
macro_rules! per_row_entry {
    ($name:ident: $args:ty) => {
        entry!($name: $args, threads = $crate::reduce::ROWS_IN_BLOCK * 32, resident = 6, shared = 0,
            blocks = |this| $crate::PerRow::extent(this).0.div_ceil($crate::reduce::ROWS_IN_BLOCK.into()));

        impl $crate::Kernel for $args {
            #[inline(always)]
            unsafe fn run(&self) {
                let row = $crate::reduce::own_row();
                if row < $crate::PerRow::extent(self).0 {
                    $crate::PerRow::row::<$crate::reduce::Warp>(self, row);
                }
            }
        }
    };
}
