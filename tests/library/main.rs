//! The library for callers who bring their own tensors and files.

mod coring;
mod ehap;
mod files;
mod support;
