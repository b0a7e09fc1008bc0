//! Tensors of f32 or f64, on the host or on a device.

use std::fmt;

use super::accelerator::{Accelerator, Allocation};
use super::checks::require_same_length;
use crate::types::{Error, Matrix, Real, Result};

/// A row-major array of up to 8 dimensions, on the host or on an [`Accelerator`]. It moves only when told to.
///
/// An operation runs where its tensors are. If they are in different places, or no kernel suits, it is computed on the
/// host and its result is put back.
///
/// ```
/// use tb_prune_host::{Accelerator, DeviceChoice, Tensor};
///
/// let device = Accelerator::open(DeviceChoice::Auto)?;
/// let single = Tensor::new(&[2, 2], vec![1f32, 2.0, 3.0, 4.0])?.to_device(&device)?;
/// assert!(single.is_on_device());
/// assert_eq!(single.to_vec()?, [1.0, 2.0, 3.0, 4.0]);
/// // Kernels are f32, so f64 falls back to the host by itself.
/// assert!(!Tensor::new(&[1], vec![1f64])?.to_device(&device)?.is_on_device());
/// # Ok::<(), tb_prune_host::Error>(())
/// ```
pub struct Tensor<T: Real> {
    shape: Vec<usize>,
    storage: Storage<T>,
}

enum Storage<T> {
    Host(Vec<T>),
    Device(Allocation),
}

impl<T: Real> Tensor<T> {
    /// The largest number of dimensions.
    pub const MAX_RANK: usize = 8;

    /// A tensor on the host. It must not be empty, and `values` must fill it.
    pub fn new(shape: &[usize], values: Vec<T>) -> Result<Self> {
        let count = shape.iter().try_fold(1, |count: usize, &length| count.checked_mul(length));
        let Some(count) = count.filter(|&count| count > 0 && shape.len() <= Self::MAX_RANK) else {
            return Err(Error::Usage(format!("{shape:?} is no shape: give up to 8 dimensions, none of them 0")));
        };
        require_same_length("the tensor", values.len(), count)?;
        Ok(Self { shape: shape.into(), storage: Storage::Host(values) })
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of its values.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it is on an accelerator.
    pub fn is_on_device(&self) -> bool {
        self.place().is_some()
    }

    /// A copy of its values.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        match &self.storage {
            Storage::Host(values) => Ok(values.clone()),
            Storage::Device(own) => own.owner.run(|_| (), |engine, ()| engine.fetch(own.row)),
        }
    }

    /// A copy on the host.
    pub fn to_host(&self) -> Result<Self> {
        Self::new(&self.shape, self.to_vec()?)
    }

    /// A copy on an accelerator, or on the host for f64.
    pub fn to_device(&self, device: &Accelerator) -> Result<Self> {
        if size_of::<T>() != size_of::<f32>() {
            return self.to_host();
        }
        let mut copy =
            Self { shape: self.shape.clone(), storage: Storage::Device(device.allocate(self.count() as u64)?) };
        copy.assign(self.to_vec()?).map(|()| copy)
    }

    /// Its device and its row there, unless it is on the host.
    pub(super) fn place(&self) -> Option<(&Accelerator, Matrix)> {
        match &self.storage {
            Storage::Host(_) => None,
            Storage::Device(own) => Some((&own.owner, own.row)),
        }
    }

    /// Its row, if it is on this device.
    pub(super) fn row_on(&self, device: &Accelerator) -> Option<Matrix> {
        self.place().filter(|(own, _)| own.is(device)).map(|(_, row)| row)
    }

    /// A new tensor of the same shape, on the same device.
    pub(super) fn like(&self, values: Vec<T>) -> Result<Self> {
        let on_host = Self::new(&self.shape, values)?;
        self.place().map(|(device, _)| on_host.to_device(device)).unwrap_or(Ok(on_host))
    }

    /// Changes its values on the host, wherever it is.
    pub(super) fn edit<R>(&mut self, change: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        if let Storage::Host(values) = &mut self.storage {
            return Ok(change(values));
        }
        let mut values = self.to_vec()?;
        let result = change(&mut values);
        self.assign(values).map(|()| result)
    }

    fn assign(&mut self, values: Vec<T>) -> Result<()> {
        match &mut self.storage {
            Storage::Host(own) => *own = values,
            Storage::Device(own) => own.owner.run(|_| (), |engine, ()| engine.upload(own.row, &values))?,
        }
        Ok(())
    }
}

impl<T: Real> fmt::Debug for Tensor<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.place().map_or("the host".into(), |(device, _)| device.id());
        write!(formatter, "{} {:?} on {place}", std::any::type_name::<T>(), self.shape)
    }
}
