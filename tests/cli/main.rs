//! The program as users run it, on the built-in model's files.

mod bad_input;
mod examine;
mod output;
mod prune;
mod support;
