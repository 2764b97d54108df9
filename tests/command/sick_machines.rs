//! A cache disk that hangs or crawls, and tight limits on files and threads.

use std::{fs, process::Command};

use rustix::{
    fs::{CWD, FileType, Mode, mknodat},
    process::geteuid,
};

use crate::user::{Ran, TRAIN, User, eventually, sorted};

/// Makes each write to a segment take `DELAY` microseconds.
const SLOW_WRITES: &str = r#"
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".segment")) usleep(DELAY);
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
"#;

#[test]
fn the_store_serves_while_writes_to_the_cache_crawl_or_hang() {
    // Either would take longer than a command is given, if every write were waited for.
    for micros in [200_000, 1_000_000_000] {
        let user = User::new();
        let keys = user.upload(2000, 100);
        user.write("slow.c", SLOW_WRITES);
        let mut compiler = Command::new("cc");
        compiler.args([
            "-shared",
            "-fPIC",
            "-o",
            "slow.so",
            "slow.c",
            &format!("-DDELAY={micros}"),
        ]);
        assert!(compiler.current_dir(user.path("")).status().unwrap().success());
        let mut epoch = user.command(&format!("epoch {TRAIN} --samples served"));
        epoch.env("LD_PRELOAD", user.path("slow.so"));
        Ran::of(epoch, b"").warns(&["cache folder", "slow or hangs"]);
        assert_eq!(sorted(user.served_keys("served")), keys);
    }
}

#[test]
fn the_store_serves_while_reads_of_the_cache_hang() {
    let user = User::new();
    let keys = user.upload(400, 100);
    user.run(&format!("warm {TRAIN}")).succeeds();
    let owner = user.start("serve");
    // Asking sooner could make `status` the owner, and `serve` would leave.
    eventually("the folder has an owner", || user.cache().join("owner.socket").exists());
    assert_eq!(user.json("status")["owner"], owner.child.id());
    // Opening a pipe waits for its other end.
    for segment in user.segments() {
        fs::remove_file(&segment).unwrap();
        mknodat(CWD, &segment, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    }
    user.run(&format!("epoch {TRAIN} --samples served")).warns(&["cache folder", "slow or hangs"]);
    assert_eq!(sorted(user.served_keys("served")), keys);
}

#[test]
fn under_any_limit_on_files_or_threads_an_epoch_works_or_names_the_limit() {
    let files = [12, 24, 48, 64, 100].map(|limit| ("nofile", limit, "ulimit -n"));
    let threads = [1, 3, 6, 9, 12, 16, 24].map(|limit| ("nproc", limit, "ulimit -u"));
    // Root has no limit on threads. This user has no other processes, and may still open any file.
    let id = 3_000_000 + std::process::id();
    let other = format!("--reuid={id} --inh-caps=+dac_override --ambient-caps=+dac_override");
    let other = if geteuid().is_root() { &other } else { "" };
    for (resource, limit, name) in files.into_iter().chain(threads) {
        let user = User::new();
        let keys = user.upload(600, 100);
        user.proxy.change(|faults| faults.usual_latency = true);
        let limited = format!("{other} /usr/bin/prlimit --{resource}={limit}");
        let mut epoch = user.command_of("/usr/bin/setpriv".as_ref(), &limited);
        epoch.arg(env!("CARGO_BIN_EXE_tailcut")).args(["epoch", TRAIN, "--samples", "served"]);
        let ran = Ran::of(epoch, b"");
        eprintln!("{name} {limit}: {:?} {}", ran.status, ran.stderr);
        assert!(!ran.stderr.contains("panicked"));
        match ran.status {
            Some(0) => assert_eq!(sorted(user.served_keys("served")), keys),
            status => assert!(matches!(status, Some(1 | 2)) && ran.stderr.contains(name)),
        }
    }
}
