//! Panics of libraries that we report as errors, and that should therefore print nothing.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::Once,
    thread,
};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The result of `call`, or the message of its panic. The first use wraps the process's panic hook,
/// which goes on seeing every other panic.
pub(crate) fn catch_quietly<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    static WRAP: Once = Once::new();
    // Where a panic ends the process, its message is all that the user gets.
    if cfg!(panic = "unwind") && !thread::panicking() {
        WRAP.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                if !CATCHING.get() {
                    earlier(info);
                }
            }));
        });
    }
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    CATCHING.set(outer);
    result.map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or_else(|| panic.downcast_ref().copied()).unwrap_or("it cannot be decoded").to_owned()
    })
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use super::*;

    #[test]
    fn a_caught_panic_is_silent_and_others_are_not() {
        const CHILD: &str = "TAILCUT_TEST_PANICS";
        if env::var_os(CHILD).is_some() {
            assert_eq!(catch_quietly(|| panic!("expected")), Err::<(), _>("expected".into()));
            assert!(panic::catch_unwind(|| panic!("a surprise")).is_err());
            return;
        }
        let output = Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "a_caught_panic_is_silent_and_others_are_not"])
            .env(CHILD, "1")
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.contains("a surprise"), "{said}");
        assert!(!said.contains("expected"), "{said}");
    }
}
