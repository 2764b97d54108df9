//! Tells a network file system from a local one.

const NETWORK: &[&str] = &[
    "afs",
    "beegfs",
    "ceph",
    "ceph-fuse",
    "cifs",
    "gcsfuse",
    "glusterfs",
    "gpfs",
    "juicefs",
    "lustre",
    "nfs",
    "nfs4",
    "panfs",
    "rclone",
    "s3fs",
    "smb3",
    "sshfs",
    "wekafs",
];

/// The kind of network file system that `device` is, if it is one. Only Linux says.
pub(crate) fn network_kind(device: u64) -> Option<String> {
    let mounts = std::fs::read("/proc/self/mountinfo").ok()?;
    let device = device as rustix::fs::Dev;
    find(
        &String::from_utf8_lossy(&mounts),
        &format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)),
    )
}

fn find(mounts: &str, device: &str) -> Option<String> {
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(device))?;
    let kind = mount.split_once(" - ")?.1.split(' ').next()?;
    NETWORK.contains(&kind.strip_prefix("fuse.").unwrap_or(kind)).then(|| kind.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn network_mounts_are_told_by_their_device() {
        let mounts = "25 1 259:2 / / rw shared:1 - ext4 /dev/nvme0n1p2 rw\n\
                      61 25 0:53 / /home rw - nfs4 files:/home rw\n\
                      62 25 0:54 / /jfs rw shared:9 - fuse.juicefs JuiceFS:x rw\n\
                      63 25 0:55 / /box rw - fuse.fuse-overlayfs none rw";
        let kinds =
            ["259:2", "0:53", "0:54", "0:55", "9:9"].map(|device| super::find(mounts, device));
        assert_eq!(kinds, [None, Some("nfs4".into()), Some("fuse.juicefs".into()), None, None]);
    }
}
