//! The module's own allocator. A read makes many small allocations on several threads, and glibc
//! spends a sixth of the read's time on them. Like glibc, this one holds its locks across a fork.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// It frees memory only as it is used, so an idle process would keep all that a burst took.
pub fn trim_now_and_then() {
    tailcut::internal::OWN_ALLOCATORS_TRIM.get_or_init(|| || mimalloc::collect(true));
}

/// Huge pages would cost each worker tens of MiB. The option must be set before the first
/// allocation, but after the allocator has started, which would else deny them to the whole process.
#[cfg(target_os = "linux")]
#[used]
// SAFETY: the section holds functions like this one, which the loader calls once.
#[unsafe(link_section = ".init_array")]
static KEEP_TO_SMALL_PAGES: extern "C" fn() = {
    extern "C" fn on_load() {
        // SAFETY: it may be called at any time, and does nothing after the first call.
        unsafe { mimalloc::sys::mi_process_init() };
        mimalloc::option_set_enabled(mimalloc::sys::mi_option_allow_thp, false);
    }
    on_load
};
