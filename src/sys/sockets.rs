//! Whether this process's connections are still handing bytes to their peers. Only Linux says.
//!
//! A write to a socket ends when the kernel has the bytes, and on a slow link the megabytes that it
//! holds may take minutes to leave.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

/// A look is too slow to take more often.
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(400);

#[derive(Debug, Default)]
pub(crate) struct SendQueues {
    looked_at: Option<Duration>,
    /// The bytes that each socket's peer has yet to acknowledge, by inode.
    unacknowledged: BTreeMap<u64, u64>,
    were_moving: bool,
}

impl SendQueues {
    /// Whether the queue of a connection to one of these ports has changed between the last two
    /// looks. This blocks.
    pub fn are_moving(&mut self, ports: &[u16], now: Duration) -> bool {
        if self.looked_at.is_some_and(|at| now < at + LOOK_EVERY) {
            return self.were_moving;
        }
        let own = own_sockets();
        let tables = ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/self/net/{it}")));
        let queues: BTreeMap<_, _> = (tables.iter().flatten().flat_map(|table| table.lines()))
            .filter_map(parse)
            .filter(|(inode, port, bytes)| {
                *bytes > 0 && ports.contains(port) && own.contains(inode)
            })
            .map(|(inode, _, bytes)| (inode, bytes))
            .collect();
        let has_changed =
            |(inode, bytes)| self.unacknowledged.get(inode).is_some_and(|was| was != bytes);
        self.were_moving = queues.iter().any(has_changed);
        (self.looked_at, self.unacknowledged) = (Some(now), queues);
        self.were_moving
    }
}

fn own_sockets() -> BTreeSet<u64> {
    let links = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let inode = |link: fs::DirEntry| {
        let target = fs::read_link(link.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    links.filter_map(inode).collect()
}

/// A socket's inode, its peer's port, and the bytes in its queue.
fn parse(line: &str) -> Option<(u64, u16, u64)> {
    let fields: Vec<&str> = line.split_whitespace().take(10).collect();
    let port = u16::from_str_radix(fields.get(2)?.rsplit_once(':')?.1, 16).ok()?;
    let bytes = u64::from_str_radix(fields.get(4)?.split_once(':')?.0, 16).ok()?;
    Some((fields.get(9)?.parse().ok()?, port, bytes))
}
