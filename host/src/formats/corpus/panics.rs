//! Turns the panics of other crates' parsers into errors.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

/// Runs a parser that panics on some damaged input. A panic is not printed, and its message becomes the error.
pub fn catch_panic<T>(parse: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CATCHING.get() {
                usual(info);
            }
        }));
    });
    let was_catching = IS_CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_CATCHING.set(was_catching);
    outcome.map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        format!("{:.200}", message.unwrap_or("it cannot be parsed"))
    })
}
