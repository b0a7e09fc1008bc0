//! Fuzzes the readers of text; docs/development.md has the command.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tb_prune_host::internals::exercise_text_readers(bytes);
});
