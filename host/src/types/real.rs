use bytemuck::Pod;
use num_traits::Float;

/// `f32` or `f64`: the element of a [`Tensor`](crate::Tensor). No other type can implement it.
pub trait Real: sealed::Arithmetic {}

impl Real for f32 {}
impl Real for f64 {}

pub mod sealed {
    use super::*;

    pub trait Arithmetic: Float + Pod + Send + Sync + std::fmt::Debug {
        /// Rounds to this precision.
        fn of(value: f64) -> Self;
        fn wide(self) -> f64;
    }

    impl Arithmetic for f32 {
        #[inline(always)]
        fn of(value: f64) -> Self {
            value as f32
        }

        #[inline(always)]
        fn wide(self) -> f64 {
            self.into()
        }
    }

    impl Arithmetic for f64 {
        #[inline(always)]
        fn of(value: f64) -> Self {
            value
        }

        #[inline(always)]
        fn wide(self) -> f64 {
            self
        }
    }
}
