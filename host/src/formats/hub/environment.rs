//! The environment variables of `huggingface_hub`, read as that library reads them.

use std::env;
use std::path::PathBuf;

/// A variable's value, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// A variable that holds a path. Environment files leave `~` and `$NAME` as they are, so they are expanded here.
pub fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let user_home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, user_home, |name| env::var(name).ok()).as_ref().into())
}

/// The folder that holds the cache and the saved token, unless each has a variable of its own.
pub fn home() -> Option<PathBuf> {
    let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// The name of the variable that forbids requests, if one does. The older name counts only where the newer is not set.
pub fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| variable(name).is_some())
        .filter(|name| is_on(name))
}
